"""TRADES, fast training and ensemble adversarial training."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from helpers import Linear, linear_problem
from rvbench.core.errors import UserError
from rvbench.defenses import defenses
from rvbench.defenses.adversarial.trades import divergence
from rvbench.defenses.networks import network
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.stage import Batch


def batch_of(x, y):
    return Batch(x, y, epoch=0, step=0, steps=1, progress=0.5, lr=0.1)


def record_passes(model):
    """Each forward pass's input, whether a gradient is taken at it, and the model's mode."""
    passes = []
    model.register_forward_pre_hook(lambda m, x: passes.append((x[0].detach(), x[0].requires_grad, m.training)))
    return passes


def towards_other_class(model, y):
    return (model.weight[1 - y] - model.weight[y]).sign().view(-1, 1, 6, 6).detach()


def test_divergence_runs_from_the_clean_prediction_and_sums_over_classes():
    clean, attacked = torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.9, 0.1]]).log()
    assert divergence(clean, attacked).item() == pytest.approx(0.5108, abs=1e-4)


@pytest.mark.parametrize("beta", [0, 6])
def test_trades_loss_and_its_gradient_through_both_predictions(beta):
    model, x, y = linear_problem()
    passes = record_passes(model)
    loss = defenses["trades"](beta=beta).loss(model, batch_of(x, y))
    x_adv = passes[-1][0]
    kl = functional.kl_div(model(x_adv).log_softmax(1), model(x).softmax(1), reduction="batchmean")
    expected = functional.cross_entropy(model(x), y) + beta * kl
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, model.weight), torch.autograd.grad(expected, model.weight))


def test_trades_search_ends_in_a_corner_that_moves_a_linear_model_most():
    model, x, y = linear_problem(classes=2)
    passes = record_passes(model)
    delta = defenses["trades"](train_eps=0.05).most_divergent(model, x) - x
    along = (delta * towards_other_class(model, y)).mean((1, 2, 3))
    torch.testing.assert_close(along.abs(), torch.full_like(along, 0.05))
    assert along.min() < 0 < along.max()  # no label tells it which way to go
    assert not any(training for _, _, training in passes)
    assert model.training and model.weight.grad is None


def test_trades_search_leaves_its_start_in_bfloat16():
    model, x = network("vit_mini", Task(1, 8, 8, 10)), 0.25 + 0.5 * torch.rand(8, 1, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        delta = defenses["trades"](train_eps=0.05).most_divergent(model, x) - x
    assert delta.abs().mean((1, 2, 3)).min() > 0.04


@pytest.mark.parametrize(("settings", "share"), [({}, 0.625), ({"attack_step_size": 1.0}, 0.5)])
def test_fat_takes_one_gradient_and_leaves_the_known_share_on_the_boundary(settings, share):
    model, x, y = linear_problem(classes=2, n=1000)
    passes = record_passes(model)
    loss = defenses["fat"](train_eps=0.1, **settings).loss(model, batch_of(x, y))
    assert [(attacked, training) for _, attacked, training in passes] == [(True, True), (False, True)]
    x_adv = passes[-1][0]
    reach = (x_adv - x) * towards_other_class(model, y)
    assert reach.max() <= 0.1 + 1e-6
    assert (reach > 0.1 - 1e-6).float().mean().item() == pytest.approx(share, abs=0.01)
    assert loss == functional.cross_entropy(model(x_adv), y)


def test_fat_learning_rate_is_a_triangle():
    optimizer_config = defenses["fat"](lr=0.2).optimizer_config()
    assert [optimizer_config.rate(at) for at in (0, 0.25, 0.5, 0.75, 1)] == pytest.approx([0, 0.1, 0.2, 0.1, 0])


def test_eat_draws_evenly_among_its_sources_and_attacks_their_own_predictions():
    model, x, y = linear_problem(classes=2, n=8)
    sources = [model, Linear(2, seed=1), Linear(2, seed=2)]
    examples = [x + 0.1 * towards_other_class(source, source(x).argmax(1)) for source in sources]
    wrong = 1 - y
    clean = functional.cross_entropy(model(x), wrong)
    expected = torch.stack([(clean + functional.cross_entropy(model(x_adv), wrong)) / 2 for x_adv in examples])
    eat = defenses["eat"](train_eps=0.1)
    losses = torch.stack([eat.mixed_loss(model, sources, batch_of(x, wrong)) for _ in range(300)])
    counts = torch.isclose(losses[:, None], expected).sum(0)
    assert counts.sum() == 300 and counts.min() > 70


def test_eat_leaves_a_fixed_source_as_it_was():
    model, x, y = linear_problem()
    source = nn.Sequential(nn.BatchNorm2d(1), Linear(seed=1))
    before = copy.deepcopy(source.state_dict())
    defenses["eat"]().mixed_loss(model, [source], batch_of(x, y)).backward()
    torch.testing.assert_close(source.state_dict(), before, rtol=0, atol=0)
    assert all(weights.grad is None for weights in source.parameters())


@pytest.mark.parametrize(
    ("name", "setting", "value", "message"),
    [
        ("trades", "attack_steps", 0, "attack_steps"),
        ("fat", "attack_step_size", 0, "attack_step_size"),
        ("sub_at", "dimensions", 0, "dimensions"),
        ("sub_at", "snapshots_per_epoch", 0, "snapshots_per_epoch"),
        ("las_awp", "strategy_every", 0, "strategy_every"),
        ("las_awp", "awp_warmup", 1, "awp_warmup"),
        ("las_awp", "min_attack_steps", 17, "above max_attack_steps"),
        ("eat", "source_archs", "resnet8,vit_huge", "vit_huge"),
        ("eat", "source_archs", "", "arch"),
    ],
)
def test_impossible_settings_are_refused_by_name(name, setting, value, message):
    with pytest.raises(UserError, match=message):
        defenses[name].create(**{setting: value})
