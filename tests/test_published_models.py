"""Models that others trained, against their published figures and the authors' AutoAttack."""

import json

import pytest

from helpers import SHARED, cli_json, needs_shared

pytestmark = needs_shared


def run(subject, *flags):
    data = "cifar10" if subject.startswith("cifar") else SHARED / "data/mnist_test.npz"
    model = f"{SHARED / 'models/subjects.py'}:{subject}"
    return cli_json("run", "--model", model, "--dataset", data, "--data-dir", SHARED / "data", *flags)


def reference(subject):
    return json.loads((SHARED / "models/autoattack.json").read_text())[subject]


@pytest.mark.parametrize(
    ("subject", "published"),
    [("cifar10_resnet2b_adv", 0.6925), ("cifar10_resnet20_std", 0.9173), ("mnist_trades_smallcnn", 0.9948)],
)
def test_clean_accuracy(subject, published):
    (record,) = run(subject, "--attack", "fgsm", "--eps", "0", "--n", 10_000)
    assert record["clean_accuracy"] == record["robust_accuracy"] == published


def test_pgd_and_apgd_on_the_adversarially_trained_resnet():
    (pgd,) = run("cifar10_resnet2b_adv", "--attack", "pgd", "--eps", "2/255", "--n", 2000)
    assert pgd["ci95"][0] < 0.5482 < pgd["ci95"][1]
    (apgd,) = run("cifar10_resnet2b_adv", "--attack", "apgd_ce", "--eps", "2/255", "--n", 500)
    assert apgd["robust_accuracy"] * 500 == pytest.approx(
        reference("cifar10_resnet2b_adv")["after_stage"]["apgd-ce"], abs=1
    )


@pytest.mark.parametrize(
    ("subject", "n"), [("cifar10_resnet2b_adv", 500), ("mnist_trades_smallcnn", 100), ("mnist_fast_at", 150)]
)
def test_cascade_matches_autoattack(subject, n):
    theirs = reference(subject)
    (record,) = run(subject, "--eps", theirs["eps"], "--n", n)
    survivors = sum(index < n for index in theirs["robust_indices"])
    assert survivors - 5 <= round(record["robust_accuracy"] * n) <= survivors + 1
    assert record["warnings"] == []
