"""L1 and L0 against solvers and exhaustive search."""

from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.optimize import linprog

from rvbench.core.errors import UserError
from rvbench.core.norms import NORMS
from rvbench.core.radius import parse_eps
from rvbench.core.threat import Threat


def images(*shape):
    """Many of their values are exactly 0 or 1."""
    return (torch.rand(*shape) * 1.4 - 0.2).clamp(0, 1)


def most_gain_in_l1(x, slopes, eps):
    """By a linear programme in each value's rise and fall."""
    x, slopes = x.flatten().double().numpy(), slopes.flatten().double().numpy()
    bounds = [(0, room) for room in np.r_[1 - x, x]]
    return -linprog(np.r_[-slopes, slopes], np.ones((1, 2 * len(x))), [eps], bounds=bounds).fun


@pytest.mark.parametrize("eps", [0, 0.01, 1, 7.5, 100])
@pytest.mark.parametrize("scale", [0.01, 1, 30])
def test_l1_projection_is_the_nearest_point_of_ball_and_box(eps, scale):
    x = images(3, 3, 4, 5)
    points = x + scale * torch.randn_like(x)
    projected = Threat("l1", eps).project(points, around=x)
    assert Threat("l1", eps).contains(projected, x).all()
    # A point of a convex set is the nearest exactly if no other lies further along what is left to go.
    for image, left, found in zip(x, points - projected, projected, strict=True):
        assert (left * (found - image)).sum() == pytest.approx(most_gain_in_l1(image, left, eps), rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("eps", [0, 0.3, 4, 100])
def test_l1_corner_gains_most(eps):
    x, slopes = images(4, 3, 5, 5), torch.randn(4, 3, 5, 5)
    x[0], slopes[0] = 0.99, slopes[0].abs()  # the radius is spread over many values
    corner = NORMS["l1"].corner(x, slopes, eps)
    assert Threat("l1", eps).contains(corner, x).all()
    for image, slope, found in zip(x, slopes, corner, strict=True):
        assert (slope * (found - image)).sum() == pytest.approx(most_gain_in_l1(image, slope, eps), rel=1e-5)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_l1_projection_of_large_images_spends_the_radius_and_no_more(scale):
    x, threat = images(2, 3, 224, 224), Threat("l1", 60)
    projected = threat.project(x + scale * torch.randn_like(x), around=x)
    assert threat.contains(projected, x).all()
    rounding = 2**-25 * (projected != x).sum().item() + 60 * 1e-6  # of each changed value, and of their sum
    assert threat.distance(projected.double(), x.double()).tolist() == pytest.approx([60, 60], abs=rounding)


@pytest.mark.parametrize("pixels", [0, 1, 3, 6, 9])
def test_l0_projection_and_corner_beat_every_choice_of_pixels(pixels):
    x, step, threat = images(30, 3, 2, 3), torch.randn(30, 3, 2, 3), Threat("l0", pixels)
    chosen = torch.tensor([[i in some for i in range(6)] for some in combinations(range(6), min(pixels, 6))])
    chosen = chosen.view(-1, 1, 1, 2, 3)
    projected, corner = threat.project(x + step, around=x), NORMS["l0"].corner(x, step, pixels)
    assert threat.contains(projected, x).all() and threat.contains(corner, x).all()
    nearest = ((x + step).clamp(0, 1).where(chosen, x) - x - step).flatten(2).norm(dim=2).amin(0)
    torch.testing.assert_close((projected - x - step).flatten(1).norm(dim=1), nearest)
    most = ((step > 0).float().where(chosen, x) * step).flatten(2).sum(2).amax(0)
    torch.testing.assert_close((corner * step).flatten(1).sum(1), most)


def test_l0_counts_a_pixel_once_however_little_it_changes():
    x = torch.full((1, 3, 4, 4), 0.5)
    point = x.clone()
    point[0, :, 0, 0], point[0, 1, 2, 2] = 1.0, 0.5 + 1e-7
    assert Threat("l0", 2).distance(point, x).item() == 2
    assert Threat("l0", 2).contains(point, x) and not Threat("l0", 1).contains(point, x)


def test_an_l0_radius_is_a_whole_number():
    assert [str(Threat("L0", parse_eps(text, "l0"))) for text in ("1", "12.0", "255")] == ["l0 1", "l0 12", "l0 255"]
    for text in ("0.5", "8/255"):
        with pytest.raises(UserError, match="number of pixels"):
            parse_eps(text, "l0")
