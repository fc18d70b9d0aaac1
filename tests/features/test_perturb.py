import copy

import pytest
import torch
from torch import nn

import rvbench
from helpers import linear_problem


def network():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(64, 3))


@pytest.mark.parametrize(("attack", "norm"), [("pgd", "linf"), ("fgsm", "linf"), ("fgsm", "l2")])
def test_every_image_reaches_the_worst_point_of_a_linear_model(attack, norm):
    model, x, y = linear_problem(2)
    y[::2] = 1 - y[::2]  # those that are wrong already must move too
    gain = (model.weight[1 - y] - model.weight[y]).detach()
    expected = x + 0.05 * (gain.sign() if norm == "linf" else gain / gain.norm(dim=1, keepdim=True)).view_as(x)
    with torch.inference_mode():
        found = rvbench.perturb(model, x.clone(), y.clone(), eps=0.05, norm=norm, attack=attack)
    torch.testing.assert_close(found, expected)


def test_the_divergence_needs_no_labels_and_moves_the_margin_as_far_as_it_can():
    model, x, _ = linear_problem(2)
    change = model(rvbench.perturb(model, x, eps="8/255", loss="kl")).diff() - model(x).diff()
    torch.testing.assert_close(change.abs(), model.weight.diff(dim=0).abs().sum().expand(64, 1) * 8 / 255)


@pytest.mark.parametrize("loss", ["ce", "kl"])
@pytest.mark.parametrize("as_function", [False, True])
def test_the_model_is_left_as_it_was(loss, as_function):
    model, x, y = network(), torch.rand(8, 1, 6, 6), torch.arange(8) % 3
    model(x).sum().backward()
    model[3].eval(), model[0].bias.requires_grad_(False)

    def facts():
        flags = [each.training for each in model.modules()] + [each.requires_grad for each in model.parameters()]
        return copy.deepcopy([model.state_dict(), [each.grad for each in model.parameters()], flags, x])

    before = facts()
    x_adv = rvbench.perturb((lambda x: model(x)) if as_function else model, x, y, eps=0.1, loss=loss)
    torch.testing.assert_close(facts(), before, rtol=0, atol=0)
    assert not x_adv.requires_grad and 0.09 < (x_adv - x).abs().max() < 0.1001 and 0 <= x_adv.min() <= x_adv.max() <= 1


def test_every_weight_still_learns_under_autocast():
    model, x = network(), torch.rand(8, 1, 6, 6)
    with torch.autocast("cpu", torch.bfloat16):
        model(rvbench.perturb(model, x, eps=0.1, loss="kl")).sum().backward()
    assert all(each.grad is not None for each in model.parameters())


@pytest.mark.parametrize(
    ("given", "cure"),
    [
        ({"x": torch.randn(2, 1, 6, 6)}, "Normalise"),
        ({"step_size": 2 / 255}, "step_size=0.25"),
        ({"attack": "cascade"}, "evaluate"),
        ({"y": None}, "kl"),
        ({"model": lambda x: x.detach().flatten(1)}, "detach"),
    ],
)
def test_what_would_spoil_a_training_is_refused(given, cure):
    model, x, y = linear_problem(n=2)
    with pytest.raises(rvbench.UserError, match=cure):
        rvbench.perturb(**{"model": model, "x": x, "y": y, "eps": 8 / 255} | given)
