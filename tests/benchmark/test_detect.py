import shutil

import numpy as np
import pytest
import torch

import rvbench
from helpers import ROOT, cli, cli_json, refusal
from rvbench.core.target import Target
from rvbench.data import open_dataset
from rvbench.evaluation.judge import judge
from rvbench.evaluation.measures.detection import Readings
from rvbench.records.detection import (
    DetectorScores,
    attackers_choice,
    auroc,
    auroc_interval,
    detection_fields,
    mean_of_two,
)
from rvbench.records.store import Store
from rvbench.reports.display import KINDS, text_of

BRIEFLY = ("detect", "--detector", "mae_det", "--n", 8, "--set", "pgd.steps=5", "--set", "orthogonal_pgd.steps=10")


@pytest.fixture
def without_cascade(monkeypatch):
    monkeypatch.setattr("rvbench.api.detect.AWARE_ATTACKS", ("orthogonal_pgd",))


def readings(wrong, alarm):
    return DetectorScores(np.array(wrong, bool).reshape(len(wrong), -1), np.array(alarm, float).reshape(len(wrong), -1))


def test_figures_by_hand():
    # The last image is wrong when clean and the fourth resists, so neither gives a positive.
    clean = readings([0, 0, 0, 0, 1], [-3, -2, -1, 1, -4])
    fields = detection_fields(clean, readings([1, 1, 1, 0, 1], [2, 0.5, -1, 9, -4]))
    assert (fields["n_attacked"], fields["n_successful"]) == (4, 3)
    assert (fields["detection_rate"], fields["false_positive_rate"], fields["evasion_rate"]) == (2 / 3, 1 / 5, 1 / 4)
    assert fields["balanced_accuracy"] == pytest.approx((2 / 3 + 4 / 5) / 2)
    assert fields["auroc"] == pytest.approx((5 + 4 + 3.5) / 15)


def test_one_unlucky_draw_is_no_success_and_rates_are_means_over_draws():
    clean = readings([[0, 0, 0, 0]] * 2, [[-1, -1, -1, 1]] * 2)
    fields = detection_fields(clean, readings([[1, 0, 0, 0], [1, 1, 1, 1]], [[-1] * 4, [1, 1, 1, -1]]))
    assert (fields["n_successful"], fields["detection_rate"], fields["evasion_rate"]) == (1, 0.75, 0.25)


def test_the_attacker_prefers_evading_then_wrong_then_quiet():
    first, second = readings([0, 1, 1, 1], [-9, 2, -1, 3]), readings([1, 1, 1, 0], [5, -1, -2, -9])
    assert attackers_choice([first, second]).tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("shift, positives", [(0.0, 40), (1.5, 8), (3.0, 40)])
def test_intervals_cover_the_truth(shift, positives):
    generator, normal = np.random.default_rng(0), torch.distributions.Normal(0, 1)
    area, detected, accepted = normal.cdf(torch.tensor([shift / 2**0.5, shift - 1.645, 1.645])).tolist()
    covered = []
    for _ in range(150):
        attacked, clean = generator.normal(shift, size=positives), generator.normal(size=60)
        low, high = auroc_interval(auroc(attacked, clean), positives, 60)
        _, (below, above) = mean_of_two((attacked > 1.645).mean(), positives, (clean <= 1.645).mean(), 60)
        covered.append([low <= area <= high, below <= (detected + accepted) / 2 <= above])
    assert (np.mean(covered, 0) > 0.92).all()


def test_auroc_interval_at_chance_and_at_the_ends():
    half_width = 1.96 * np.sqrt(2001 / 12) / 1000  # Mann and Whitney's variance
    assert auroc_interval(0.5, 1000, 1000) == pytest.approx((0.5 - half_width, 0.5 + half_width), abs=1e-4)
    low, high = auroc_interval(1.0, 20, 20)
    assert 0.8 < low < 0.97 and high == 1
    assert auroc_interval(0.0, 20, 20) == pytest.approx((0, 1 - low))


def test_reports_both_attackers_and_agrees_with_the_judge(tmp_path, monkeypatch):
    read, points = Readings.read, {}

    def recording(entrant, x, label):
        points[label] = x
        return read(entrant, x, label)

    monkeypatch.setattr(Readings, "read", recording)
    unaware, aware = cli_json(*BRIEFLY, "--eps", 0.1)
    assert [(row["attack"], row["aware"]) for row in (unaware, aware)] == [
        ("pgd", False),
        ("orthogonal_pgd+cascade", True),
    ]
    assert aware["evasion_rate"] > unaware["evasion_rate"] and aware["auroc"] < unaware["auroc"]

    guard, (x, y) = rvbench.load_detector("mae_det"), open_dataset("fashion-mini", None).test[:8]
    right = guard(x).argmax(1) == y
    for row, label in ((unaware, "pgd"), (aware, "chosen points")):
        assert (points[label] - x).abs().max() <= 0.1 + 1e-6
        withstood = judge(Target(guard), points[label][right], y[right], clean=False)
        assert (row["n_attacked"], row["evasion_rate"]) == (right.sum(), pytest.approx(1 - withstood.accuracy))
    stored = next(row for row in Store(tmp_path / "results").all("detections") if not row["aware"])
    assert np.allclose(np.ravel(stored["outcomes"]["attacked"]["alarm"]), guard.guarded(points["pgd"])[1], atol=1e-4)


def test_a_repeated_run_comes_from_the_store_and_a_changed_one_does_not(without_cascade, monkeypatch, tmp_path):
    first = cli_json(*BRIEFLY)
    for change in (("--seed", 1), ("--set", "false_positive_rate=0.2")):
        assert not any(row["cached"] for row in cli_json(*BRIEFLY, *change))
    assert [row["cached"] for row in cli_json(*BRIEFLY, "--set", "selective=true")] == [True, False]
    monkeypatch.setattr(rvbench.get_attack("pgd"), "__call__", None)
    shutil.rmtree(tmp_path / "results/shards")
    assert cli_json(*BRIEFLY) == [row | {"cached": True} for row in first]


def test_a_radius_has_the_same_figures_alone_as_in_a_list(without_cascade, tmp_path):
    alone = cli_json(*BRIEFLY, "--eps", 0.1, "--results", tmp_path / "alone")
    listed = cli_json(*BRIEFLY, "--eps", "8/255,0.1")[2:]
    assert [row | {"seconds": 0} for row in alone] == [row | {"seconds": 0} for row in listed]


def test_says_so_when_no_example_succeeds():
    records = cli_json(*BRIEFLY, "--eps", 0)
    for record in records:
        assert (record["n_successful"], record["evasion_rate"]) == (0, 0)
        assert record["auroc"] is record["balanced_accuracy"] is record["detection_rate_ci95"] is None
    assert text_of(KINDS["detect"], records).count("no successful examples") == 6


def test_a_dry_run_fits_and_stores_nothing(tmp_path):
    plan = cli_json("detect", "--detector", "odds", "--n", 8, "--dry-run")
    assert [(job["job"], job["defense"], job["attack"]) for job in plan] == [
        ("train", "odds", None),
        ("evaluate", "standard", "pgd"),
        ("detect", "standard + odds", "pgd"),
        ("evaluate", "standard + odds", "orthogonal_pgd"),
        ("evaluate", "standard + odds", "cascade"),
        ("detect", "standard + odds", "orthogonal_pgd+cascade"),
    ]
    assert not list(tmp_path.rglob("*.safetensors")) and not list(tmp_path.rglob("*.json"))


def test_mae_det_guards_a_randomised_defense(without_cascade):
    result = cli("detect", "--detector", "mae_det", "--defense", "mae_ens", "--n", 4, "--no-train", "--set", "steps=2")
    assert result.exit_code == 0 and "in front of mae_ens" in result.stdout, result.stderr


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((), "Give --detector NAME"),
        (("--detector", "odd"), "Did you mean odds"),
        (("--detector", "nic", "--defense", "vanilla"), "nic cannot guard vanilla: it reads the layers of a single"),
        (("--detector", "odds", "--defense", "mae_ens"), "odds cannot guard mae_ens"),
        (("--detector", "jtla"), "no weights of jtla"),
        (("--detector", "odds", "--set", "false_positive_rate=5"), "a share and must be below 1"),
        (("--detector", "odds", "--set", "false_positive_rate=1e-4"), "needs 9999 held-out images"),
    ],
)
def test_refusals(arguments, message):
    assert message in refusal("detect", "--no-train", *arguments)


def test_detectors_are_listed_with_citations():
    listed = cli_json("list", "detectors")
    assert [entry["name"] for entry in listed] == ["gat", "jtla", "mae_det", "nic", "odds"]
    assert all(entry["citation"] and entry["settings"]["false_positive_rate"] == 0.05 for entry in listed)


def test_the_detector_in_the_manual_runs(without_cascade):
    exec(
        (ROOT / "docs" / "detectors.md").read_text().split("```python")[-1].partition("```")[0], {"__name__": __name__}
    )
    unaware, aware = rvbench.detect("far_from_mean", n=16, settings={"steps": 10})
    assert unaware["n_successful"] and aware["evasion_rate"] >= unaware["evasion_rate"] > 0.3


def test_cascade_runs_on_a_randomised_detector():
    aware = rvbench.detect("odds", n=4, eps=0.1, settings={"steps": 2, "odds.train_size": 300})[1]
    assert aware["evasion_rate"] > 0.5
