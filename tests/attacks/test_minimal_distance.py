"""Minimal distances against the closed form of a linear model."""

import pytest
import torch
from masking import MASKS, Wrapped
from torch import nn

from helpers import Linear, linear_problem
from rvbench.attacks.minimal_distance import nearest_adversarial
from rvbench.core.errors import UserError
from rvbench.core.model import Guarded
from rvbench.core.norms import NORMS
from rvbench.core.target import Target

ALL_NORMS = ["linf", "l2", "l1", "l0"]


@torch.no_grad()
def exact_distances(model, x, y, norm):
    """For each wrong class, the shortest move within [0, 1] that closes its gap; then the least of those."""
    slopes = (model.weight[None] - model.weight[y][:, None]).double()
    pixels = x.flatten(1)[:, None].double()
    gaps, room, slopes = -(slopes * (pixels - 0.5)).sum(2), (1 - pixels).where(slopes > 0, pixels), slopes.abs()
    if norm == "l0":
        gains = (slopes * room).unflatten(2, (x.shape[1], -1)).sum(2).sort(descending=True).values
        lengths = 1 + (gains.cumsum(2) <= gaps[..., None]).sum(2).double()
    elif norm == "l1":
        slopes, order = slopes.sort(descending=True)
        gains = slopes * room.gather(2, order)
        lengths = ((gaps[..., None] - gains.cumsum(2) + gains).clamp(min=0).minimum(gains) / slopes).sum(2)
    else:
        direction, low, high = slopes if norm == "l2" else slopes.sign(), 0 * gaps, 0 * gaps + 100
        for _ in range(40):
            middle = (low + high) / 2
            moves = (middle[..., None] * direction).minimum(room)
            enough = (moves * slopes).sum(2) > gaps
            low, high = low.where(enough, middle), middle.where(enough, high)
        lengths = moves.norm(2 if norm == "l2" else torch.inf, 2)
    return lengths.scatter(1, y[:, None], torch.inf).amin(1).float()


def wrong_one_by_one(model, points, y):
    return torch.cat([model(point[None]).argmax(1) for point in points]) != y


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("norm", ALL_NORMS)
def test_the_closed_form_of_a_linear_model(norm, classes):
    model, x = Linear(classes, (3, 5, 5)), (1.4 * torch.rand(32, 3, 5, 5) - 0.2).clamp(0, 1)
    y, target = model(x).argmax(1), Target(model, batch_size=16)
    points = nearest_adversarial(target, x, y, norm)
    assert wrong_one_by_one(model, points, y).all()
    assert 0 <= points.min() <= points.max() <= 1
    found, exact = NORMS[norm].length(points - x), exact_distances(model, x, y, norm)
    torch.testing.assert_close(found, exact, rtol=5e-3, atol=2e-4)
    assert not target.ledger.warnings


@pytest.mark.parametrize("mask", ["logits x 1000", "logits / 1000", "softmax"])
def test_the_scale_of_the_outputs_does_not_matter(mask):
    model, x, y = linear_problem(n=16)
    points = nearest_adversarial(Target(Wrapped(model, MASKS[mask]), probabilities=mask == "softmax"), x, y, "l2")
    torch.testing.assert_close(NORMS["l2"].length(points - x), exact_distances(model, x, y, "l2"), rtol=5e-3, atol=2e-4)


@pytest.mark.parametrize("norm", ALL_NORMS)
def test_points_of_a_network_stay_wrong_in_other_batches(norm):
    layers = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(96, 4, bias=False)
    model, x = nn.Sequential(*layers).eval(), torch.rand(12, 3, 6, 6)
    y = model(x).argmax(1)
    y[0] = (y[0] + 1) % 4
    with torch.inference_mode():
        points = nearest_adversarial(Target(model), x, y, norm, steps=20)
    assert torch.equal(points[0], x[0])
    assert wrong_one_by_one(model, points, y).all()
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())


class Watched(Linear, Guarded):
    """Rejects an image whose first row is brighter than 0.5, which some of the nearest points are."""

    def guarded(self, x):
        return self(x), 10 * (x[:, 0, 0].mean(1) - 0.5)


class Stepped(Watched):
    def guarded(self, x):
        logits, alarm = super().guarded(x)
        return logits, alarm.sign().detach()

    def guarded_surrogate(self, x):
        return Watched.guarded(self, x)


@pytest.mark.parametrize("kind", [Watched, Stepped])
def test_points_pass_the_detector(kind):
    model, (_, x, _) = kind(2), linear_problem(2, n=24)
    x[:, 0, 0] += 0.499 - x[:, 0, 0].mean(1, keepdim=True)
    y = model(x).argmax(1)
    unguarded = nearest_adversarial(Target(Linear(2)), x, y, "l2")
    assert (model.guarded(unguarded)[1] > 0).sum() >= 5
    points = nearest_adversarial(Target(model), x, y, "l2")
    assert wrong_one_by_one(model, points, y).all()
    assert (model.guarded(points)[1] <= 0).all()
    # Leaving the mean of the first row alone is always allowed, and costs this much.
    slope = (model.weight[1] - model.weight[0]).detach().view(6, 6)
    level = torch.cat([slope[:1] - slope[0].mean(), slope[1:]])
    enough = exact_distances(model, x, y, "l2") * slope.norm() / level.norm()
    assert (NORMS["l2"].length(points - x) <= 1.05 * enough).all()


@pytest.mark.parametrize(
    ("mask", "norm"),
    [
        *zip(
            ["no_grad", "numpy without detach", "one-hot", "NaN gradients", "outside torch"],
            ALL_NORMS * 2,
            strict=False,
        )
    ],
)
def test_a_hidden_gradient_changes_no_distance(mask, norm):
    model, x, y = linear_problem(n=3 if mask == "outside torch" else 8)  # a search on scores alone is slow
    target = Target(Wrapped(model, MASKS[mask]))
    points = nearest_adversarial(target, x, y, norm)
    assert (target(points).argmax(1) != y).all()
    tolerance = 0.03 if mask == "outside torch" else 5e-3  # without a gradient, only cascade brings a point nearer
    torch.testing.assert_close(
        NORMS[norm].length(points - x), exact_distances(model, x, y, norm), rtol=tolerance, atol=2e-4
    )
    assert ("weak_search" in target.ledger.warnings) == (mask == "outside torch")


@pytest.mark.parametrize("norm", ALL_NORMS)
def test_the_image_comes_back_where_nothing_fools_the_model(norm):
    model, x, _ = linear_problem(n=3)
    stubborn = Wrapped(model, lambda model, x: model(x) + 1000 * torch.eye(10)[0])
    assert torch.equal(nearest_adversarial(Target(stubborn), x, torch.zeros(3).long(), norm, steps=14), x)


def test_a_randomised_model_is_refused():
    model, x, y = linear_problem(n=2)
    with pytest.raises(UserError, match="randomised model has no minimal distance"):
        nearest_adversarial(Target(model, randomized=True), x, y, "l2")
