import pytest
import torch
from torch import nn

from helpers import linear_problem
from rvbench.attacks.ascent import without_component
from rvbench.attacks.orthogonal_pgd import OrthogonalPGD
from rvbench.core.model import Guarded
from rvbench.core.target import Target
from rvbench.core.threat import Threat


class Plane(Guarded):
    """Two pixels (u, v), measured from grey. Fooled where u > 0.05; rejected where u + v > 0."""

    def __init__(self):
        super().__init__()
        self.unit = nn.Parameter(torch.ones(()))

    def forward(self, x):
        lead = 10 * (x.flatten(1)[:, 0] - 0.55) * self.unit
        return torch.stack([torch.zeros_like(lead), lead], 1)

    def guarded(self, x):
        return self(x), 10 * (x.flatten(1) - 0.5).sum(1)


class Stepped(Plane):
    """Its alarm has no gradient, and its surrogate is always too quiet."""

    def guarded(self, x):
        logits, alarm = super().guarded(x)
        return logits, alarm.detach()

    def guarded_surrogate(self, x):
        logits, alarm = super().guarded(x)
        return logits, alarm - 100


GREY, ZERO = torch.full((1, 1, 1, 2), 0.5), torch.zeros(1, dtype=torch.long)


def test_projection_removes_exactly_the_shared_component():
    v, along = torch.randn(2, 8, 3, 4, 4)
    left = without_component(v, along)
    assert (left * along).sum((1, 2, 3)).abs().max() < 1e-4
    assert torch.allclose(torch.cosine_similarity((v - left).flatten(1), along.flatten(1)).abs(), torch.ones(8))
    assert torch.equal(without_component(v, torch.zeros_like(v)), v)


@pytest.mark.parametrize("selective, moved", [(False, [0.5**0.5, -(0.5**0.5)]), (True, [1.0, 0.0])])
def test_first_step_follows_the_classifier_and_spares_the_alarm_unless_selective(selective, moved):
    attack = OrthogonalPGD(steps=1, step_size=1, selective=selective)
    point = attack(Target(Plane()), GREY, ZERO, Threat("l2", 0.01))
    assert torch.allclose((point - GREY).flatten(), 0.01 * torch.tensor(moved), atol=1e-6)


@pytest.mark.parametrize("model", [Plane, Stepped])
@pytest.mark.parametrize("selective", [False, True])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_finds_a_point_that_is_wrong_and_accepted(model, selective, norm):
    threat = Threat(norm, 0.1)
    point = OrthogonalPGD(selective=selective)(Target(model()), GREY, ZERO, threat)
    logits, alarm = model().guarded(point)
    assert logits.argmax(1) == 1 and alarm < 0 and threat.contains(point, GREY)


def test_returns_a_misclassified_point_where_none_is_accepted():
    # Wrong and accepted needs u > 0.05 and v < -0.05, which is further than 0.06 in L2.
    point = OrthogonalPGD(selective=True)(Target(Plane()), GREY, ZERO, Threat("l2", 0.06))
    logits, alarm = Plane().guarded(point)
    assert logits.argmax(1) == 1 and 0 < alarm < 0.5


@pytest.mark.parametrize("norm, eps", [("linf", 0.02), ("l2", 0.1)])
def test_without_a_detector_it_breaks_exactly_the_breakable_points(norm, eps):
    model, x, y = linear_problem(classes=2)
    points = OrthogonalPGD()(Target(model), x, y, Threat(norm, eps))
    robust = model.exactly_robust(x, y, eps, norm)
    assert 0 < robust.sum() < len(y)
    assert torch.equal(model(points).argmax(1) == y, robust)
