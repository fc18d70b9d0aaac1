"""Weak spots that gradients within the ball rarely find. One that is found must be tried on all the other images."""

import json

import pytest
import torch
from masking import Noisy
from torch import nn

import rvbench
from helpers import ROOT, linear_problem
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
    result = rvbench.evaluate(Noisy(model, 1e-3) if is_random else model, images, eps=RADII[norm], norm=norm)
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)
    assert "weak_search" not in [warning.code for warning in result.warnings]  # no image is left to doubt


@pytest.mark.parametrize(("norm", "eps"), [("l2", 0.07), ("l1", 0.3)])
def test_the_noise_of_a_random_model_is_not_taken_for_a_weak_spot(norm, eps):
    model, x, y = linear_problem(2, 100)
    result = rvbench.evaluate(Noisy(model, 0.1), (x, y), eps=eps, norm=norm)
    assert 0.2 < result.robust_accuracy < 0.9 and [warning.code for warning in result.warnings] == ["randomized"]


def test_on_a_transformer_in_l2_it_finds_the_weak_spots_that_autoattack_misses():
    theirs = json.loads((ROOT / "results/evidence/pgd_at-quick-l2-0.5.json").read_text())["runs"]["autoattack/0"]
    model, images = rvbench.load_defense("pgd_at"), open_dataset("fashion-mini").test[:64]
    result = rvbench.evaluate(model, images, eps=0.5, norm="l2")
    assert result.robust.sum() < theirs["robust"][:64].count("1") and not result.warnings


@pytest.mark.parametrize("norm", ["l2", "l1"])
def test_distances_find_the_weak_spot_too(norm):
    model, images = problem()
    assert rvbench.distances(model, images, norm=norm).accuracy_at(RADII[norm]) == 0
