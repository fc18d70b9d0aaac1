import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from helpers import Linear
from rvbench.core.errors import UserError
from rvbench.core.model import Ensemble
from rvbench.defenses.ensembles.adp import ADP, log_volume
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.stage import Batch


@pytest.mark.parametrize(("members", "alpha", "beta"), [(3, 0, 0), (2, 2, 0.5), (5, 1, 3)])
def test_loss_is_the_papers_formula(members, alpha, beta):
    model = Ensemble(Linear(seed=seed) for seed in range(members))
    x, y = torch.rand(6, 1, 6, 6), torch.randint(10, (6,))
    expected = 0
    for logits, label in zip(model.member_logits(x).double().unbind(1), y, strict=True):
        p = logits.softmax(1)
        wrong = p[:, torch.arange(10) != label]
        wrong = wrong / wrong.norm(dim=1, keepdim=True)
        entropy = -(p.mean(0) * p.mean(0).log()).sum()
        volume = torch.det(wrong @ wrong.T + 1e-6 * torch.eye(members))
        expected += -p[:, label].log().sum() - alpha * entropy - beta * volume.log()
    loss = ADP(members=members, entropy_weight=alpha, diversity_weight=beta).loss(model, Batch(x, y, 0, 0, 1, 0, 0))
    assert loss.item() == pytest.approx(expected.item() / 6, rel=1e-3)


def test_volume_of_orthogonal_and_of_identical_members():
    y = torch.tensor([0])
    orthogonal = 50 * functional.one_hot(torch.tensor([[1], [2], [3]]), 10).double()
    assert log_volume(orthogonal, y).item() == pytest.approx(0, abs=1e-5)
    assert log_volume(orthogonal[[0, 0, 0]], y).item() == pytest.approx(math.log(3e-12), abs=1e-3)


def test_volume_ignores_the_true_class_however_confident():
    logits, y = torch.randn(3, 4, 10), torch.arange(4)
    confident = nn.Parameter(logits + 1000 * functional.one_hot(y, 10))
    volume = log_volume(confident, y)
    volume.sum().backward()
    assert torch.equal(volume, log_volume(logits, y))
    assert confident.grad.isfinite().all()


def test_refuses_as_many_members_as_classes():
    assert len(ADP.create("quick").build(Task(1, 8, 8, 4)).members) == 3
    with pytest.raises(UserError, match="more classes than members"):
        ADP.create("quick").build(Task(1, 8, 8, 3))
