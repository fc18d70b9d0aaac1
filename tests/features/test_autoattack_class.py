"""rvbench.AutoAttack beside the authors' own driver, and on models whose answer is known."""

import re
from pathlib import Path

import pyautoattack
import pytest
import torch
from torch import nn

import rvbench
from helpers import linear_problem


def shortened(adversary):
    for part in (adversary.apgd, adversary.apgd_targeted, adversary.fab):
        part.n_iter = 5
    adversary.square.n_queries = 10
    return adversary


@pytest.mark.parametrize(("version", "norm", "eps"), [("standard", "Linf", 0.02), ("rand", "L2", 0.1)])
def test_the_authors_versions_return_the_authors_points(version, norm, eps):
    model, x, y = linear_problem(n=24, shape=(1, 10, 10))
    y[:3] = (y[:3] + 1) % 10
    theirs = shortened(pyautoattack.AutoAttack(model, norm=norm, eps=eps, version=version, seed=3))
    ours = shortened(rvbench.AutoAttack(model, norm=norm, eps=eps, version=version))
    ours.seed, random_state = 3, torch.get_rng_state()
    with torch.no_grad():
        x_adv, y_adv = ours.run_standard_evaluation(x, y, bs=7, return_labels=True, state_path=None)
    assert torch.equal(random_state, torch.get_rng_state()) and model.training and model.weight.grad is None
    expected = theirs.run_standard_evaluation(x, y, batch_size=7)
    assert torch.equal(x_adv, expected[0]) and torch.equal(y_adv, expected[1])
    assert 3 < (y_adv != y).sum() < 24


def test_a_randomised_model_has_to_be_right_on_as_many_draws_as_with_the_authors(capsys):
    def coin(x):  # right on 70% of its draws, whatever the image
        return torch.tensor([[0.0, 2, 1], [2, 0, 1]])[(torch.rand(len(x)) < 0.7).long()] + 1e-3 * x.flatten(1)

    x, y = torch.rand(2000, 3, 1, 1), torch.zeros(2000).long()
    adversary = shortened(rvbench.AutoAttack(coin, eps=0.01, version="rand", seed=0))
    adversary.apgd.eot_iter = 1
    _, answers = adversary.run_standard_evaluation(x, y, bs=2000, return_labels=True)
    assert (answers == y).float().mean() == pytest.approx(0.7**3, abs=0.04)  # the clean draw, and one for each stage
    assert "randomized defense" not in capsys.readouterr().out
    adversary.version = "custom"
    adversary.run_standard_evaluation(x[:8], y[:8])
    assert "randomized defense" in capsys.readouterr().out


@pytest.mark.parametrize(("version", "classes"), [("cascade", 2), ("cascade", 10), ("standard", 5)])
def test_breaks_exactly_the_breakable_images_and_logs_each_stage(version, classes, capsys):
    model, x, y = linear_problem(classes, n=32)
    robust = model.exactly_robust(x, y, 0.02)
    adversary = shortened(rvbench.AutoAttack(model, norm="Linf", eps=0.02, version=version, log_path="log.txt"))
    x_adv = adversary.run_standard_evaluation(x, y)
    assert torch.equal(model(x_adv).argmax(1) == y, robust) and torch.equal(x_adv[robust], x[robust])
    log = Path("log.txt").read_text()
    assert log == capsys.readouterr().out and log.endswith(f"robust accuracy: {robust.float().mean():.2%}\n")
    assert re.findall(r"robust accuracy after (\S+):", log) == [name.upper() for name in adversary.attacks_to_run]


def test_custom_attacks_one_at_a_time(capsys):
    model, x, y = linear_problem(n=8)
    adversary = shortened(rvbench.AutoAttack(lambda x: model(x), eps=0.2, version="custom", verbose=False))
    adversary.attacks_to_run, adversary.apgd.n_restarts, adversary.fab.n_restarts = ["apgd-ce", "fab"], 2, 2
    found = adversary.run_standard_evaluation_individual(x, y, bs=8, return_labels=True)
    assert list(found) == adversary.attacks_to_run == ["apgd-ce", "fab"]
    assert all((labels != y).all() and adversary.clean_accuracy(points, y) == 0 for points, labels in found.values())
    assert capsys.readouterr().out == ""


def test_a_state_resumes_with_its_examples_and_answers_for_nothing_else():
    model, x, y = linear_problem(n=16)

    def adversary(eps=0.02):
        return shortened(rvbench.AutoAttack(model, eps=eps, seed=0))

    interrupted, resumed = adversary(), adversary()
    interrupted.fab.perturb = resumed.apgd.perturb = None  # calling it fails
    with pytest.raises(TypeError):
        interrupted.run_standard_evaluation(x, y, state_path=Path("state"))
    expected = adversary().run_standard_evaluation(x, y)
    assert torch.equal(resumed.run_standard_evaluation(x, y, state_path=Path("state")), expected)
    resumed.apgd_targeted.n_target_classes = 2
    for other in (adversary(0.03), resumed):
        with pytest.raises(rvbench.UserError, match="another state_path"):
            other.run_standard_evaluation(x, y, state_path=Path("state"))


def test_mistakes_are_refused_before_the_work():
    model, x, y = linear_problem(3, n=4)
    for cure, call in {
        "cascade": lambda: rvbench.AutoAttack(model).run_standard_evaluation(x, y),
        "Normalise": lambda: rvbench.AutoAttack(model).run_standard_evaluation(x - 0.5, y),
        "custom": lambda: rvbench.AutoAttack(model, attacks_to_run=["fab"]),
        "8/255": lambda: rvbench.AutoAttack(nn.Identity(), eps=8),
    }.items():
        with pytest.raises(rvbench.UserError, match=cure):
            call()
