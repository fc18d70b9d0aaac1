import json
import re
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

import rvbench
from helpers import ROOT, SHARED, Linear, cli, linear_problem, needs_shared, refusal

OWN = "--model", "helpers:Linear", "--dataset", "data.npz"


@pytest.fixture
def robust():
    model, x, y = linear_problem(n=20)
    np.savez("data.npz", x=x, y=y)
    return model.exactly_robust(x, y, 0.02).float().mean()


def test_the_paragraph_has_the_facts_of_the_run_and_an_entry_for_each_citation(robust):
    flags = "--attack", "pgd,cascade", "--set", "pgd.steps=7", "--eps", 0.02, "--name", "50% ours_2", "--cite"
    text, _, entries = cli("run", *OWN, *flags).stdout.partition("\n\n@")
    facts = "20 images", "linf 0.02", "steps=7", f"version {rvbench.get_attack('cascade').version}", r"50\% ours\_2"
    assert all(fact in " ".join(text.split()) for fact in (*facts, f"robust accuracy {100 * robust:.1f}"))
    assert re.findall(r"cite\{(.*?)\}", text) == ["madry2018towards", "rvbench"]
    assert re.findall(r"\{(\w+),\n", entries) == ["rvbench", "madry2018towards"]


def test_every_attack_from_a_paper_can_be_cited(robust):
    (record,) = rvbench.run(model=Linear(), dataset="data.npz", attack="fgsm")
    for entry in rvbench.entries("attacks"):
        years = re.findall(r"20\d\d", entry["citation"].replace("arXiv ", "20"))[:1]
        assert re.findall(r"year = \{(\d+)", rvbench.cite([record | {"attack": entry["name"]}]))[:1] == years
    assert f"version: {version('rvbench')}\n" in (ROOT / "CITATION.cff").read_text()


def test_an_installed_plug_in_is_not_cited_as_rvbenchs(robust):

    class Theirs(rvbench.get_attack("fgsm")):
        __module__, citation = "numpy.attacks", "Lee, 2027"

    paragraph = " ".join(rvbench.cite(rvbench.run(model=Linear(), dataset="data.npz", attack=Theirs)).split())
    assert "Lee, 2027, version" in paragraph and "implementation" not in paragraph


def test_a_users_model_is_no_defense_and_has_no_profile(robust):
    run = "run", *OWN, "--attack", "fgsm"
    for command in (run, (*run, "--dry-run"), (*run, "--format", "latex"), ("distances", *OWN), ("leaderboard",)):
        shown = cli(*command).stdout
        assert "Linear" in shown and "defense" not in shown and "profile" not in shown
    assert (
        "| defense " in (shown := cli("run", "--defense", "standard", "--attack", "fgsm").stdout) and "quick" in shown
    )


class Fragile(Linear):
    """It is right on few images, and any change gives another answer."""

    def __init__(self):
        super().__init__(1000, shape=(3, 4, 4))

    def forward(self, x):
        return (100 * super().forward(x[..., ::8, ::8])).sin()


@needs_shared
def test_a_submission_has_the_figures_of_the_run():
    given = {"dataset": "cifar10", "data_dir": SHARED / "data", "attack": "autoattack", "allow_low_accuracy": True}
    given |= {"model": Fragile(), "mean": 0, "std": 1, "robustbench": "Ours.json"}
    for wrong, cure in [
        ({}, "n=10000"),
        ({"n": 10_000, "eps": 0.03}, "8/255"),
        ({"attack": "cascade"}, "autoattack"),
        ({"n": 10_000, "resize": 28}, "resize"),
        ({"n": 10_000, "model": rvbench.RejectClass(Fragile())}, "detector"),
    ]:
        with pytest.raises(rvbench.UserError, match=cure):
            rvbench.run(**given | wrong)
    (record,) = rvbench.run(**given, n=10_000)
    written = json.loads(Path("Ours.json").read_text())
    assert float(written["clean_acc"]) == pytest.approx(100 * record["clean_accuracy"]) and record["clean_accuracy"]
    assert [written[name] for name in ("dataset", "eps", "autoattack_acc")] == ["cifar10", "8/255", "0.00"]


def test_a_submission_on_other_images_is_refused(robust):
    assert "cifar10" in refusal("run", *OWN, "--attack", "autoattack", "--robustbench", "Ours.json")
    assert not Path("Ours.json").exists()
