"""Models that others trained, against their published figures and the authors' AutoAttack."""

import json
import runpy

import pytest
import torch

from helpers import SHARED, cli_json, needs_shared
from rvbench.data import open_dataset

pytestmark = needs_shared


def data_for(subject):
    return "cifar10" if subject.startswith("cifar") else str(SHARED / "data/mnist_test.npz")


def run(subject, *flags):
    model = f"{SHARED / 'models/subjects.py'}:{subject}"
    return cli_json("run", "--model", model, "--dataset", data_for(subject), "--data-dir", SHARED / "data", *flags)


def reference(subject):
    return json.loads((SHARED / "models/autoattack.json").read_text())[subject]


def test_clean_accuracy_on_the_whole_test_set():
    (record,) = run("cifar10_resnet2b_adv", "--attack", "fgsm", "--eps", "0", "--n", 10_000)
    assert record["clean_accuracy"] == record["robust_accuracy"] == 0.6925


@pytest.mark.parametrize(
    ("subject", "n", "published"), [("cifar10_resnet20_std", 500, 0.9173), ("mnist_trades_smallcnn", 1000, 0.9948)]
)
def test_clean_accuracy_on_a_part_is_that_of_a_plain_call(subject, n, published):
    (record,) = run(subject, "--attack", "fgsm", "--eps", "0", "--n", n)
    model = runpy.run_path(str(SHARED / "models/subjects.py"))[subject]().eval()
    x, y = open_dataset(data_for(subject), SHARED / "data").test[:n]
    with torch.no_grad():
        assert record["clean_accuracy"] == (model(x).argmax(1) == y).double().mean()
    assert record["clean_ci95"][0] < published < record["clean_ci95"][1]


def test_pgd_and_apgd_on_the_adversarially_trained_resnet():
    pgd, apgd, _ = run("cifar10_resnet2b_adv", "--attack", "pgd,apgd_ce", "--eps", "2/255", "--n", 500)
    left = reference("cifar10_resnet2b_adv")["after_stage"]["apgd-ce"]
    assert apgd["robust_accuracy"] * 500 == pytest.approx(left, abs=1)
    assert pgd["robust_accuracy"] * 500 == pytest.approx(left, abs=3)  # both raise the cross-entropy
    assert pgd["ci95"][0] < 0.5482 < pgd["ci95"][1]


@pytest.mark.parametrize(
    ("subject", "n"), [("cifar10_resnet2b_adv", 500), ("mnist_trades_smallcnn", 100), ("mnist_fast_at", 150)]
)
def test_cascade_matches_autoattack(subject, n):
    theirs = reference(subject)
    (record,) = run(subject, "--eps", theirs["eps"], "--n", n)
    survivors = sum(index < n for index in theirs["robust_indices"])
    assert survivors - 5 <= round(record["robust_accuracy"] * n) <= survivors + 1
    assert record["warnings"] == []
