"""Weak spots that gradients within the ball rarely find. One that is found must be tried on all the other images."""

import pytest
import torch
from masking import Noisy
from torch import nn

import rvbench
from helpers import linear_problem
from rvbench.core.seeds import seeded
from rvbench.data import open_dataset

# Each radius just suffices to raise the three pixels of the spot to 0.5, or to 1 in L1 and L0.
RADII = {"linf": 0.5, "l2": 0.87, "l1": 3, "l0": 3}
SPOT = [3, 50, 77]


class WeakSpot(nn.Module):
    """Answers 1 where the three pixels are bright. Only on an image with a white lower half does a gradient say so."""

    def __init__(self):
        super().__init__()
        self.distraction = nn.Linear(256, 3)
        self.distraction.weight.data[:, SPOT] = 0

    def forward(self, x):
        x = x.flatten(1)
        spot, hint = x[:, SPOT], (x[:, 128:].mean(1) - 0.6).clamp_min(0)
        trigger = 100 * (spot.mean(1) - 0.45).clamp_min(0) + hint * (spot + 0.1).mean(1)
        return 0.01 * self.distraction(x) + torch.stack([torch.ones_like(hint), trigger, 0 * hint], 1)


def problem():
    with seeded("weak spot"):
        model, x = WeakSpot(), 0.01 * torch.rand(24, 1, 16, 16)
    x[:2, :, 8:] = 1
    return model, (x, torch.zeros(len(x), dtype=torch.long))


@pytest.mark.parametrize("is_random", [False, True])
@pytest.mark.parametrize("norm", RADII)
def test_a_weak_spot_that_two_images_show_is_found_on_all(norm, is_random):
    model, images = problem()
    attack = rvbench.get_attack("cascade")(effort="thorough" if norm == "linf" else "standard")
    result = rvbench.evaluate(Noisy(model, 1e-3) if is_random else model, images, attack, RADII[norm], norm=norm)
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)
    assert "weak_search" not in [warning.code for warning in result.warnings]  # no image is left to doubt


@pytest.mark.parametrize(("norm", "eps"), [("l2", 0.07), ("l1", 0.3)])
def test_the_noise_of_a_random_model_is_not_taken_for_a_weak_spot(norm, eps):
    model, x, y = linear_problem(2, 100)
    result = rvbench.evaluate(Noisy(model, 0.1), (x, y), eps=eps, norm=norm)
    assert 0.2 < result.robust_accuracy < 0.9 and [warning.code for warning in result.warnings] == ["randomized"]


def test_on_a_transformer_in_l2_it_leaves_fewer_than_autoattack_and_warns():
    model, images = rvbench.load_defense("pgd_at"), open_dataset("fashion-mini").test[:250]
    result = rvbench.evaluate(model, images, eps=0.5, norm="l2")
    assert result.robust.sum() < 128  # the best of transfer without the boundary search; AutoAttack leaves 135
    assert "weak_search" in [warning.code for warning in result.warnings]


def test_distances_warn_of_a_weak_spot_that_their_own_search_misses():
    model, images = rvbench.load_defense("pgd_at"), open_dataset("fashion-mini").test[:128]
    assert [warning.code for warning in rvbench.distances(model, images, norm="l2").warnings] == ["distances_loose"]
