import pytest
import torch
from torch import nn

from helpers import linear_problem
from rvbench import UserError, evaluate
from rvbench.attacks.adaptive import pf_a3
from rvbench.attacks.adaptive.pf_a3 import PFA3, RestartSchedule, Round, most_promising, round_plan, step_sizes
from rvbench.attacks.best_points import BestPoints
from rvbench.core.target import Target
from rvbench.core.threat import Threat


@pytest.mark.parametrize(("classes", "norm", "eps"), [(2, "l2", 0.1), (10, "linf", 0.01)])
def test_breaks_exactly_the_breakable_points(classes, norm, eps):
    model, x, y = linear_problem(classes)
    result = evaluate(model, (x, y), PFA3(restarts=1), eps, norm=norm, batch_size=48)
    assert torch.equal(result.robust, model.exactly_robust(x, y, eps, norm))
    assert 0 < result.robust_accuracy < 1


def test_the_normal_schedule_costs_what_was_published():
    # The authors report 2.2 million backward passes for 6,578 survivors.
    gradients = sum(share * restarts * (start + steps) for share, start, steps, restarts in pf_a3.NORMAL_ROUNDS)
    assert gradients == pytest.approx(2.2e6 / 6578, rel=0.02)


def test_rounds_grow_with_many_classes_or_few_survivors():
    assert round_plan(12, bias_mode=False, classes=10, surviving=0.5) == Round(0.03, 7, 67, 50)
    assert round_plan(12, bias_mode=False, classes=1000, surviving=0.5) == Round(0.03, 7, 77, 32)
    assert round_plan(3, bias_mode=True, classes=1000, surviving=0.5) == Round(1, 10, 25, 11)
    assert round_plan(9, bias_mode=False, classes=10, surviving=0.09) == Round(1, 7, 57, 11)


def test_step_sizes_by_hand():
    assert step_sizes(2, 2) == pytest.approx([1, 1, 1, 0.1 + 0.9 * 0.75])
    assert step_sizes(0, 11)[6] == pytest.approx(0.001 + 0.999 / 2)


def test_discarding_keeps_the_survivors_nearest_the_boundary():
    x = torch.zeros(6, 1, 1, 1)
    best = BestPoints(Target(nn.Identity()), x)
    best.offer(torch.arange(6), x, torch.tensor([-3.0, 0.5, -0.1, -2.0, 5e-5, -1.0]))
    assert most_promising(best, 0.4, floor=1).tolist() == [4, 2]
    assert most_promising(best, 0.03, floor=3).tolist() == [4, 2, 5]


@pytest.mark.parametrize(("n", "floor"), [(10, 1), (250, 3), (1000, 10)])
def test_the_floor_scales_with_the_number_of_images(n, floor):
    model, x, y = linear_problem(n=n)
    assert RestartSchedule(PFA3(), Target(model), x, y, Threat("linf", 0.01)).floor == floor


@pytest.mark.parametrize(("successes", "on_rival"), [(10, -0.8), (9, 0.8)])
def test_start_directions_follow_the_first_successes_once_there_are_enough(successes, on_rival):
    model, x, y = linear_problem()
    campaign, rows = RestartSchedule(PFA3(), Target(model), x, y, Threat("l2", 0.1)), torch.arange(len(x))
    campaign.evidence = torch.tensor([[-0.3, -0.2]]).repeat(successes, 1)
    weights = campaign.direction(rows, number=2, restarts=10, bias_mode=False)
    third = model(x).topk(3).indices[:, 2]
    assert weights[rows, third].tolist() == pytest.approx([on_rival] * len(x))
    assert -0.5 <= weights[rows, y].unique().item() <= 0.1


def test_a_randomised_model_gets_the_best_point_and_not_a_lucky_one(monkeypatch):
    monkeypatch.setattr(pf_a3, "NORMAL_ROUNDS", pf_a3.NORMAL_ROUNDS[:2])
    model, x, y = linear_problem(2, n=16)
    model.register_forward_hook(lambda _, inputs, logits: logits + 0.05 * torch.randn_like(logits))
    noisy = Target(model, randomized=True)
    points = PFA3(draws=2)(noisy, x, y, Threat("linf", 0.1))
    assert noisy.ledger.backward == 2 * 16 * (8 + 7 + 15)
    assert torch.allclose(points, x + 0.1 * (model.weight[1 - y] - model.weight[y]).sign().view_as(x), atol=1e-6)


def test_a_floor_given_as_a_count_is_refused():
    with pytest.raises(UserError, match="share of the images"):
        PFA3(floor=100)
