import pytest
import torch
from masking import Wrapped
from torch import nn
from torch.nn import functional

import rvbench
from helpers import linear_problem
from rvbench.attacks import attacks
from rvbench.attacks.ascent import expected_loss
from rvbench.attacks.gradients.fast_copy import half_types
from rvbench.attacks.gradients.softening import activation_widths, softening
from rvbench.attacks.losses import margin
from rvbench.core.target import Target
from rvbench.core.threat import Threat
from rvbench.data import open_dataset

ACTIVATIONS = {
    "relu": torch.relu,
    "relu in place": nn.ReLU(inplace=True),
    "leaky": nn.LeakyReLU(0.2),
    "relu6": nn.ReLU6(),
    "hardtanh": lambda z: functional.hardtanh(z, -2, 3),
    "gelu": nn.GELU(),
    "silu in place": nn.SiLU(inplace=True),
}


def value_and_slope(activation, width):
    z = (torch.arange(-8, 8, 0.1) + 0.05).requires_grad_()
    with softening([width], torch.ones(1)):
        value = activation(z.clone())
    return value, torch.autograd.grad(value.sum(), z)[0]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_softening_keeps_the_value_and_tends_to_the_true_slope(name):
    (value, slope), (_, narrow), (wide_value, wide) = (value_and_slope(ACTIVATIONS[name], w) for w in (0, 1e-4, 1))
    assert torch.equal(value, wide_value)
    torch.testing.assert_close(narrow, slope)
    assert wide.diff().abs().max() < 0.6 * slope.diff().abs().max()


class Trap(nn.Module):
    """A ReLU that is off except near one corner of the ball. A faint slope leads to the opposite corner."""

    def forward(self, x):
        along = 20 * (x.flatten(1) - 0.5).mean(1)
        return functional.pad((20 * (along - 0.9).relu() - 0.1 * along - 1)[:, None], (1, 0))


def test_switches_on_a_relu_that_no_gradient_points_to():
    data = torch.full((8, 1, 12, 12), 0.5), torch.zeros(8, dtype=torch.long)
    plain, soft = (rvbench.evaluate(Trap(), data, attack, 0.05) for attack in ("pgd", "cascade"))
    assert (plain.robust_accuracy, soft.robust_accuracy) == (1, 0)


def purified(network, x):
    with torch.enable_grad():
        (slope,) = torch.autograd.grad(network(point := x.detach().requires_grad_()).square().sum(), point)
    return network(x - 0.1 * slope)


@pytest.mark.parametrize(("route", "count"), [(lambda network, x: network(x), 1), (purified, 0)])
def test_a_model_whose_answer_would_change_is_not_softened(route, count):
    torch.manual_seed(0)
    network, (_, x, y) = nn.Sequential(nn.Flatten(), nn.Linear(36, 20), nn.ReLU(), nn.Linear(20, 10)), linear_problem()
    objective = expected_loss(Target(Wrapped(network, route)), y, margin)
    assert len(activation_widths(objective, x, Threat("linf", 0.1))) == count


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_thorough_spends_more_but_under_a_tenth_of_autoattack(norm):
    (model, x, y), eps = linear_problem(n=100), {"linf": 0.01, "l2": 0.05}[norm]
    usual, thorough = (
        rvbench.evaluate(model, (x, y), eps=eps, norm=norm, settings={"effort": effort})
        for effort in ("standard", "thorough")
    )
    assert torch.equal(thorough.robust, model.exactly_robust(x, y, eps, norm))
    few, many = (result.forward_passes + result.backward_passes for result in (usual, thorough))
    assert few < 400 * thorough.robust.sum() <= many < 970 * thorough.robust.sum()


def test_minimum_margin_is_exact_on_a_linear_model_once_it_tries_every_class():
    model, x, y = linear_problem(n=200)
    exact = model.exactly_robust(x, y, 0.02)
    one, every = (rvbench.evaluate(model, (x, y), attacks["minimum_margin"](targets=k), 0.02) for k in (1, 9))
    assert torch.equal(every.robust, exact) and one.robust.sum() > exact.sum()


def test_a_transformer_is_searched_in_bfloat16_and_loses_no_image(monkeypatch):
    model, images = rvbench.load_defense("pgd_at"), open_dataset("fashion-mini").test[:6]
    exact = rvbench.evaluate(model, images, eps=0.1).robust
    monkeypatch.setattr("rvbench.attacks.gradients.fast_copy.has_fast_bfloat16", lambda device: True)
    large = nn.Sequential(nn.Flatten(1, 2), nn.TransformerEncoderLayer(192, 3, 768, batch_first=True), nn.Flatten())
    assert half_types(Target(large.eval()), torch.rand(2, 1, 64, 192)) == [torch.bfloat16]
    assert half_types(Target(model), images[0]) == []  # too small to gain

    monkeypatch.setattr("rvbench.attacks.gradients.fast_copy._BFLOAT16_PAYS_FROM", 0)
    types = []
    model.register_forward_hook(lambda module, inputs, output: types.append(inputs[0].dtype))
    assert torch.equal(rvbench.evaluate(model, images, eps=0.1).robust, exact)
    assert types.count(torch.bfloat16) > 30
