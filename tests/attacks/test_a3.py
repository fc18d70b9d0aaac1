import math
import re

import optuna
import pytest
import torch
from torch import nn
from torch.nn import functional

from helpers import cli_json, linear_problem
from rvbench import UserError, evaluate
from rvbench.attacks.adaptive.a3.attack import A3
from rvbench.attacks.adaptive.a3.losses import SearchedLoss, typical_logits
from rvbench.attacks.adaptive.a3.methods import usable_methods
from rvbench.attacks.adaptive.a3.networks import SearchNetwork, assemble, choose_networks, stages_of
from rvbench.attacks.adaptive.a3.scoring import CandidateScorer
from rvbench.attacks.adaptive.a3.search import successive_halving, tpe_trials
from rvbench.attacks.adaptive.a3.space import SPACE, Candidate, suggest
from rvbench.core.model import Guarded
from rvbench.core.target import Target
from rvbench.core.threat import Threat

SHORT = A3(rounds=2, trials=3, samples=64, passes=30)
PGD = Candidate("pgd", {"steps": 4, "step_size": 1.0})


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def rounding():
    return Apply(lambda x: (x * 4096).round() / 4096)


def attacked(candidate, model, x, y, threat, **traits):
    scorer = CandidateScorer(Target(model, **traits), x, y, threat, draws=2)
    return scorer, scorer.score(candidate, SearchNetwork(scorer.target), torch.arange(len(x)))


@pytest.mark.parametrize(("classes", "norm", "eps"), [(2, "l2", 0.1), (3, "linf", 0.02)])
def test_breaks_exactly_the_breakable_points(classes, norm, eps):
    model, x, y = linear_problem(classes)
    result = evaluate(model, (x, y), SHORT, eps, norm=norm)
    assert torch.equal(result.robust, model.exactly_robust(x, y, eps, norm))
    assert result.notes[0].code == "a3_program"
    assert result.notes[0].message.endswith(f"leaving {int(result.robust.sum())}.")


def test_gets_through_a_stage_that_stops_pgd():
    model, x, y = linear_problem(2)
    defended, exact = nn.Sequential(rounding(), model), model.exactly_robust(x, y, 0.02)
    assert evaluate(defended, (x, y), "pgd", 0.02).robust_accuracy > exact.float().mean() + 0.3
    result = evaluate(defended, (x, y), A3(rounds=1, trials=2, passes=20), 0.02)
    assert torch.equal(result.robust, exact)
    assert re.search(r"BPDA by .* for stage 0 \(Apply\)", result.notes[0].message)


def test_removes_a_stage_whose_gradient_misleads():
    model, x, y = linear_problem(2)
    defended = nn.Sequential(Apply(lambda v: 2 * v.detach() - v), model)
    result = evaluate(defended, (x, y), A3(rounds=1, trials=2, passes=20), 0.02)
    assert torch.equal(result.robust, model.exactly_robust(x, y, 0.02))
    assert "stage 0 (Apply) removed" in result.notes[0].message


def test_uses_the_surrogate_of_a_model_that_has_one():
    model, x, y = linear_problem(2)
    hard = Apply(lambda v: functional.one_hot(model(v).argmax(1), 2).float())
    hard.surrogate = lambda v: model(v).softmax(1)
    result = evaluate(hard, (x, y), A3(rounds=1, trials=2, passes=20), 0.02)
    assert torch.equal(result.robust, model.exactly_robust(x, y, 0.02))


def test_bpda_keeps_the_output_and_learns_a_gradient_that_the_identity_gets_wrong():
    model, x, _ = linear_problem(2, n=8)
    target = Target(nn.Sequential(nn.Sequential(nn.Identity(), Apply(lambda v: 1 - v.detach())), model))
    stages = stages_of(target, x)
    assert [(stage.removable, len(stage.substitutes)) for stage in stages] == [(True, 0), (True, 3), (False, 0)]
    points = x.clone().requires_grad_()
    logits = assemble(target, stages, {"stage 0.1 (Apply)": "a fitted convolution"}).target(points)
    assert torch.equal(logits, target(x))
    (gradient,) = torch.autograd.grad(logits[:, 0].sum(), points)
    assert functional.cosine_similarity(gradient.flatten(1), -model.weight[:1]).min() > 0.999


def test_a_sequential_with_its_own_forward_is_not_taken_apart():
    class Doubling(nn.Sequential):
        def forward(self, x):
            return super().forward(2 * x)

    model, x, _ = linear_problem()
    target = Target(Doubling(rounding(), model))
    assert choose_networks(target, x, score=None) == [SearchNetwork(target)]


@pytest.mark.parametrize("threat", [Threat("linf", 0.04), Threat("l2", 0.2)], ids=str)
@pytest.mark.parametrize(
    ("method", "values", "share"),
    [
        ("fgsm", {"repeats": 2}, 0.9),
        ("pgd", {"steps": 8, "step_size": 1.0, "targets": 1}, 1),
        ("apgd", {"steps": 10, "rho": 0.75}, 1),
        ("deepfool", {"steps": 3, "candidates": 1}, 1),
        ("fab", {"steps": 5, "overshoot": 1.05, "pull_back": 0.9, "targets": 1}, 1),
        ("square", {"steps": 60, "area": 0.5}, 0.3),
        ("nes", {"steps": 5, "step_size": 0.5, "pairs": 20}, 0.6),
    ],
)
def test_each_method_finds_its_share_within_its_passes_and_the_ball(method, values, share, threat):
    model, x, y = linear_problem(2, n=32)
    candidate, breakable = Candidate(method, values), ~model.exactly_robust(x, y, threat.eps, threat.norm)
    scorer, _ = attacked(candidate, model, x, y, threat)
    assert threat.contains(scorer.best.points, x).all()
    assert (model(scorer.best.points).argmax(1) != y).sum() >= share * breakable.sum() > 0
    assert scorer.target.ledger.forward <= 32 * (candidate.passes + 2)  # the clean logits and the score
    assert (scorer.target.ledger.backward == 0) == (method in ("square", "nes"))


def test_square_is_offered_in_l2_only_where_its_tiles_fit():
    fitting = [size for size in range(3, 33) if "square" in usable_methods(Threat("l2", 1.0), size, size)]
    assert {6, 28, 32} <= set(fitting)
    assert not {4, 12, 14, 18} & set(fitting)


@pytest.mark.parametrize(
    ("loss", "wanted", "expected"),
    [
        (SearchedLoss("ce"), None, math.log(sum(map(math.exp, (4, 2, 1, -1)))) - 4),
        (SearchedLoss("ce", difference=True), 2, 1 - 4),
        (SearchedLoss("l1"), None, -4),
        (SearchedLoss("l1", softmax=True), 2, math.e / sum(map(math.exp, (4, 2, 1, -1)))),
        (SearchedLoss("hinge"), None, 2 - 4),
        (SearchedLoss("hinge", difference=True), 2, (1 - 4) + (2 - 4)),
        (SearchedLoss("dlr"), None, (2 - 4) / (4 - 1)),
        (SearchedLoss("dlr"), 2, (1 - 4) / (4 - 0)),
        (SearchedLoss("logit_matching"), None, 9 + 1 + 0 + 4),
        (SearchedLoss("logit_matching"), 2, -14),
    ],
)
def test_losses_by_hand(loss, wanted, expected):
    logits, wanted = torch.tensor([[4.0, 2.0, 1.0, -1.0]]), wanted and torch.tensor([wanted])
    assert loss(logits, torch.tensor([0]), wanted, torch.ones(1, 4)).item() == pytest.approx(expected, abs=1e-6)


def test_logit_matching_has_a_reference_for_a_class_without_images():
    clean, labels = torch.tensor([[5.0, 1, 2], [0, 7, 3], [1, 9, 4]]), torch.tensor([0, 1, 1])
    assert typical_logits(clean, labels, torch.tensor([0, 2]), torch.tensor([1, 2])).tolist() == [[0, 7, 3], [1, 4, 9]]


def test_every_suggestion_is_cut_to_the_limit_and_no_further():
    study, methods = optuna.create_study(sampler=optuna.samplers.RandomSampler(0)), set()
    for _ in range(60):
        candidate = suggest(study.ask(), list(SPACE), classes=10, networks=1)
        methods.add(candidate.method)
        assert all(candidate.within(limit, 10).passes <= limit for limit in (5, 100, 8000))
        assert candidate.within(10**9, 10) == candidate
    assert methods == set(SPACE)
    costly = Candidate("pgd", {"steps": 100, "repeats": 5, "targets": 8})
    assert costly.within(100, classes=5).values == {"steps": 24, "repeats": 1, "targets": 4}


def test_tpe_learns_from_its_scores_repeats_and_is_silent(capfd):
    def tried():
        torch.manual_seed(1)
        trials = tpe_trials(lambda trial: trial.suggest_float("value", 0, 1), lambda value: -abs(value - 0.8), 32)
        return [value for _, value in trials]

    values = tried()
    assert (torch.tensor(values[-15:]) - 0.8).abs().median() < 0.12
    assert values == tried()
    assert capfd.readouterr() == ("", "")


def test_halving_rescores_ever_fewer_candidates_on_ever_more_images():
    sizes = []

    def score(candidate, rows):
        sizes.append(len(rows))
        return 100 * (candidate == 50)

    assert successive_halving([(each, each) for each in range(64)], score, torch.arange(500), 100) == 50
    assert sizes == [100] * 16 + [200] * 4


@pytest.mark.parametrize(("images", "trials", "samples"), [(3, 8, 4), (5, 7, 4), (9, 33, 4), (40, 33, 4)])
def test_the_estimate_counts_every_run_of_the_search_when_all_images_resist(monkeypatch, images, trials, samples):
    runs = []
    monkeypatch.setattr(CandidateScorer, "score", lambda self, _, network, rows, **__: runs.append(len(rows)) or 0.0)
    model, x, y = linear_problem(2, n=40)
    attack, target = A3(rounds=2, trials=trials, samples=samples, passes=30), Target(model)
    attack(target, x[:images], y[:images], Threat("linf", 0.02))
    assert attack.expected_shard_passes(target, images) == 30 * sum(runs)


def test_a_dry_run_prices_the_search_once_for_each_shard(monkeypatch):
    monkeypatch.setattr("rvbench.evaluation.engine.models.Subject.seconds_per_pass", 1.0)
    untrained = "run", "--defense", "standard", "--set", "epochs=9", "--attack", "a3", "--eps", 0.1, "--dry-run"
    seconds = [cli_json(*untrained, "--n", n)[-1]["estimated_seconds"] for n in (16, 64)]
    assert seconds == [3 * (12 * 16 + 3 * 16 + n) * 100 for n in (16, 64)]


def test_the_score_is_the_error_in_percent_and_a_detected_point_is_no_error():
    class Wary(Guarded, Apply):
        def guarded(self, x):
            return self(x), torch.ones(len(x))

    model, x, y = linear_problem(2)
    error = 100 * (~model.exactly_robust(x, y, 0.02)).float().mean()
    assert 0 < attacked(PGD, model, x, y, Threat("linf", 0.02))[1] - error < 0.07
    assert attacked(PGD, Wary(model), x, y, Threat("linf", 0.02))[1] < 0.07


def test_no_image_is_dropped_on_a_randomised_model():
    model, x, y = linear_problem(2, n=8)
    scorer, _ = attacked(PGD, nn.Sequential(nn.Dropout(0.1), model), x, y, Threat("linf", 0.2), randomized=True)
    assert scorer.target.ledger.backward == 8 * 4 * 2
    assert torch.equal(scorer.best.points, x)  # a trial's points are not kept
    scorer.score(PGD, SearchNetwork(scorer.target), torch.arange(8), final=True)
    assert scorer.best.fooled.all()
    assert len(scorer.best.active()) == 8


@pytest.mark.parametrize(("eps", "rounds"), [(0.5, 1), (0.001, 3)])
def test_the_sequence_ends_once_a_randomised_model_has_no_survivor(eps, rounds):
    model, x, y = linear_problem(2, n=8)
    noisy = nn.Sequential(Apply(lambda x: x + 0.001 * torch.randn_like(x)), model)
    result = evaluate(noisy, (x, y), A3(trials=2, passes=10, draws=1), eps)
    (program,) = (note.message for note in result.notes if note.code == "a3_program")
    assert program.count("leaving") == rounds
    assert (result.robust_accuracy == 0) == (rounds == 1)


def test_a_limit_that_no_attack_fits_is_refused():
    with pytest.raises(UserError, match="passes must be at least 5"):
        A3(passes=4)
