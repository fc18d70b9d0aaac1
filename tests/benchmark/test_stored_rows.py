"""What `leaderboard` and `compare` make of a store that has grown over time."""

import re

import pytest
from paper_stores import first_right, stored_run

from helpers import ROOT, cli, cli_json
from rvbench.records.store import Store


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "results")


@pytest.mark.parametrize("further", [{"version": 2}, {"seed": 1}])
def test_a_further_run_of_an_attack_does_not_count_against_the_model_that_faced_it(store, further):
    for name in ("fat", "trades"):
        stored_run(store, name, "cascade", 0.1, first_right(60))
    stored_run(store, "fat", "cascade", 0.1, first_right(70)[::-1], **further)
    (record,) = cli_json("compare", "fat", "trades")
    assert record["robust_accuracies"] == [0.6, 0.6]
    assert [warning["code"] for warning in record["warnings"]] == ["lower_figure_left_out"]


def test_models_that_share_no_version_of_an_attack_are_still_compared(store):
    stored_run(store, "fat", "cascade", 0.1, first_right(60), version=3)
    stored_run(store, "trades", "cascade", 0.1, first_right(50), version=4)
    assert cli_json("compare", "fat", "trades")[0]["robust_accuracies"] == [0.6, 0.5]


def test_a_comparison_keeps_the_figures_of_each_profile_together(store):
    for profile, eps, clean in (("small", 0.1, 70), ("medium", 0.2, 90)):
        for name in ("fat", "trades"):
            right = first_right(clean - 50), first_right(clean)
            stored_run(store, name, "cascade", eps, *right, model=[name, profile], profile=profile)
    assert [each["profiles"] for each in cli_json("compare", "fat", "trades")] == [["small"] * 2, ["medium"] * 2]
    lines = cli("compare", "fat", "trades", "--format", "latex").stdout.splitlines()
    figures = [re.findall(r"[\d.]+", line) for line in lines if line.startswith("fat")]
    assert figures == [["70.0", "20.0"], ["90.0", "40.0"]]


def test_a_warning_in_latex_names_the_row_that_it_is_about(store):
    stored_run(store, "fat", "cascade", 0.1, first_right(60))
    stored_run(store, "fat", "cascade", 0.1, first_right(9, 50))
    weak = stored_run(store, "fat", "pgd", 0.1, first_right(9, 50), model="another")["provenance"]["model_key"][:8]
    (named,) = re.findall(r"Warning \((.*), unranked\)", cli("leaderboard", "--format", "latex").stdout)
    assert named == f"fat@{weak} on 50 images of cifar10 at linf 0.1"


def test_the_same_weights_have_one_training_and_each_is_told_apart_below_the_tables():
    printed = cli("leaderboard", "--results", ROOT / "results", "--dataset", "cifar10").stdout
    lines = re.findall(r"- Model \((.*)\): (.*)", printed)
    described = dict(lines)
    assert len(described) == len(lines)
    assert "10 adapt epochs" in described["mae_ens with fixed masks, medium, cifar10"]


def test_a_record_with_numbers_as_keys_is_read_again(store):
    store.write("runs", "key", {"rates": {5: 0.1, 10: 0.01}})
    assert store.read("runs", "key") == {"rates": {"5": 0.1, "10": 0.01}}
