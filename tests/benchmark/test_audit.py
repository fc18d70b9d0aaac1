"""The audit's evidence on a user's own model: planted examples, AutoAttack on the nearest survivors, and the store."""

import pytest
import torch
from masking import MASKS, Noisy, Wrapped
from torch import nn

import rvbench
from helpers import Linear, linear_problem
from rvbench.attacks.external.autoattack_nearest import AutoAttackOnNearest
from rvbench.core.target import Target
from rvbench.core.threat import Threat
from rvbench.evaluation.engine.task import PartlyFailed
from rvbench.evaluation.measures import binarization

MODEL, X, Y = linear_problem(2, n=24)


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 64), nn.ReLU(), nn.Linear(64, 2)).eval()


def said(record):
    return {each["code"]: each["message"] for each in [*record["notes"], *record["warnings"]]}


@pytest.fixture
def blind_cascade(monkeypatch, few_planted):
    """It takes one short step, so that it breaks little but still tells which images are near."""
    attack = rvbench.get_attack("pgd")(steps=1, step_size=0.1, random_start=False)
    monkeypatch.setattr("rvbench.attacks.cascade.attack.Cascade.__call__", lambda _, *given: attack(*given))


@pytest.mark.parametrize("threat", [Threat("linf", 0.05), Threat("l2", 0.2)])
def test_a_planted_example_exists_and_is_hard_to_find(threat, monkeypatch):
    point = binarization._on_the_surface(X[:1], threat)
    monkeypatch.setattr(binarization, "_on_the_surface", lambda *_: point)
    planted = binarization.planted(Target(network(), num_classes=2), X[:1], threat)
    assert threat.contains(point, X[:1]).all() and planted(point).argmax() == 1
    assert not planted(threat.random_point(X[:1].expand(500, -1, -1, -1))).argmax(1).any()


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_sound_attack_finds_what_was_planted(outputs):
    linear = nn.Sequential(nn.Flatten(), nn.Linear(36, 64), nn.Linear(64, outputs))  # one step finds the worst point
    *_, worst = rvbench.audit(model=linear, dataset=(X[:4], Y[:4]), eps=0.05, nearest=0)
    assert said(worst)["binarization"].startswith("cascade found 4 of the 4 examples")


def test_a_weak_attack_is_found_out_and_the_leaderboard_says_so(blind_cascade, monkeypatch):
    monkeypatch.setattr("rvbench.attacks.external.autoattack.AutoAttack.stages", ("apgd-ce",))
    given = {"model": MODEL, "eps": 0.03, "results": "results"}
    *runs, worst = rvbench.audit(dataset=(X, Y), nearest=3, **given)
    by_attack = {run["attack"]: round(len(X) * run["robust_accuracy"]) for run in runs}
    assert by_attack["autoattack_nearest"] == by_attack["cascade"] - 3
    assert "3 of the 3 survivors" in said(worst)["autoattack_stronger"] and "binarization_failed" in said(worst)
    rvbench.audit(dataset=(X, Y), nearest=0, **given)  # fewer checks clear nothing
    rvbench.run(attack="fgsm", dataset=(X[:8], Y[:8]), **given)
    for row in rvbench.leaderboard("results"):
        assert said(row).keys() >= {"autoattack_stronger", "binarization_failed", "cascade_beaten"}


class FirstPixel(nn.Module):
    """Wrong on a share of its draws that is the first pixel."""

    def forward(self, x):
        wrong = (torch.rand(len(x)) < x[:, 0, 0, 0]).float()
        return torch.stack([1 - wrong, wrong], 1)


@pytest.mark.parametrize(("before", "after", "is_found"), [(0, 1, True), (0.3, 0.95, True), (0, 0, False)])
def test_autoattack_is_found_stronger_however_many_images_there_are(before, after, is_found, monkeypatch):
    monkeypatch.setattr("rvbench.attacks.cascade.attack.Cascade.__call__", lambda _, target, x, *rest: x + before)
    monkeypatch.setattr("rvbench.attacks.external.autoattack.AutoAttack.__call__", lambda _, target, x, *r: x + after)
    target, x = Target(FirstPixel(), 2, randomized=before > 0), torch.zeros(1000, 1, 2, 2)
    torch.manual_seed(0)
    points = AutoAttackOnNearest()(target, x, torch.zeros(1000).long(), Threat("linf", 1))
    assert ("autoattack_stronger" in target.ledger.warnings) == is_found
    assert (points[:, 0, 0, 0] > before).sum() == 8 * is_found


@pytest.mark.parametrize(("classes", "last"), [(3, nn.Softmax(1)), (1, nn.Sigmoid())])
def test_an_example_is_planted_in_probabilities_where_no_linear_layer_is_reached(classes, last, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, classes, 6), nn.Flatten(), last).eval()
    target, threat = Target(model, max(2, classes), probabilities=True, sigmoid=classes == 1), Threat("linf", 0.05)
    point = X[:1] + threat.eps * model[0].weight[:1].detach().sign()
    monkeypatch.setattr(binarization, "_on_the_surface", lambda *_: point)
    assert binarization.planted(target, X[:1], threat)(torch.cat([X[:1], point])).argmax(1).tolist() == [0, 1]


class Preprocessing(rvbench.Ensemble):
    def forward(self, x):
        return super().forward(1 - x)


def test_a_check_that_fails_costs_neither_the_other_findings_nor_the_next_model(blind_cascade):
    models = [Preprocessing([Linear(2), Linear(2)]), MODEL]
    with pytest.raises(PartlyFailed, match="mora needs") as failed:
        rvbench.audit(model=models, dataset=(X, 1 - Y), eps=0.03, nearest=0, results="results", allow_low_accuracy=True)
    first, second = (record for record in failed.value.records if record["attack"] == "worst_case")
    assert said(first).keys() >= {"audit_incomplete", "cascade_beaten"} and "audit_incomplete" not in said(second)
    assert "cascade_beaten" in said(rvbench.leaderboard("results")[0])


@pytest.mark.filterwarnings("ignore:The store has results of a model with the weights")
def test_findings_across_radii_reach_the_leaderboard(few_planted):
    masked = Wrapped(Linear(2), MASKS["reversed gradient"])
    rvbench.audit(model=masked, dataset=(X[:12], Y[:12]), eps=0.01, nearest=0, results="results")
    (row,) = rvbench.leaderboard("results")
    assert "unbounded_attack_fails" in said(row)
    mended = Wrapped(Linear(2), lambda model, x: model(x))
    rvbench.run(model=mended, dataset=(X[:12], Y[:12]), eps=0.01, results="results")
    (other,) = (each for each in rvbench.leaderboard("results") if each["model"] != row["model"])
    assert "unbounded_attack_fails" not in said(other)
    (comparison,) = rvbench.compare(row["model"], other["model"], "results")
    assert "unbounded_attack_fails" in {each["code"] for each in comparison["warnings"]}


@pytest.mark.parametrize(("attack", "settings", "rank"), [("cascade", {"effort": "thorough"}, 1), ("pgd", {}, None)])
def test_the_thorough_cascade_earns_a_rank(attack, settings, rank):
    rvbench.run(model=MODEL, attack=attack, settings=settings, dataset=(X[:2], Y[:2]), eps=0.01, results="results")
    assert rvbench.leaderboard("results")[0]["rank"] == rank


def test_an_ensemble_faces_mora_and_a_random_model_has_nothing_planted(blind_cascade):
    given = {"dataset": (X, Y), "eps": 0.03, "nearest": 0, "profile": "quick"}
    *runs, worst = rvbench.audit(model=rvbench.Ensemble([Linear(2), Linear(2)]), **given)
    assert (runs[-1]["attack"], runs[-1]["robust_accuracy"]) == (
        "mora",
        int(MODEL.exactly_robust(X, Y, 0.03).sum()) / 24,
    )
    assert "mora_stronger" in said(worst)
    assert "neither randomness" in said(rvbench.audit(model=Noisy(MODEL, 0.01), **given, n=2)[-1])["binarization"]
