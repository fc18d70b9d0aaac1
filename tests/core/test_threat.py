import pytest
import torch
from scipy.optimize import brentq

from rvbench.core.errors import UserError
from rvbench.core.radius import format_eps, parse_eps
from rvbench.core.threat import Threat


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("exact", [False, True])
def test_projection_lands_inside_and_leaves_inside_points_alone(norm, exact):
    for _ in range(50):
        x = (torch.rand(5, 3, 4, 7) * 1.4 - 0.2).clamp(0, 1)
        threat = Threat(norm, 10 ** (-3 * torch.rand(()).item()) * 0.9)
        ball = threat.around(x, exact=exact)
        projected = ball.project(x + torch.randn_like(x) * 10 ** torch.randn(()))
        assert threat.contains(projected, x).all()
        inside = threat.random_point(x)
        assert threat.contains(inside, x).all()
        torch.testing.assert_close(ball.project(inside), inside)


def test_exact_l2_projection_is_the_nearest_point_of_ball_and_box():
    x, step = (torch.rand(1, 1, 8, 8) * 1.6 - 0.3).clamp(0, 1), torch.randn(1, 1, 8, 8)
    scale = brentq(lambda s: ((x + s * step).clamp(0, 1) - x).norm().item() - 1, 0, 1)
    torch.testing.assert_close(Threat("l2", 1).around(x, exact=True).project(x + step), (x + scale * step).clamp(0, 1))


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    ("pixel", "inside"), [(1.0, True), (0.851, True), (0.849, False), (1.01, False), (torch.nan, False)]
)
def test_contains(norm, pixel, inside):
    x = torch.full((1, 1, 3, 3), 0.95)
    point = x.clone()
    point[0, 0, 1, 1] = pixel
    assert Threat(norm, 0.1).contains(point, x).item() == inside


def test_a_tiny_gradient_still_gives_a_full_l2_step():
    assert Threat("l2", 1).direction(torch.full((1, 1, 2, 2), 1e-30)).flatten().tolist() == [0.5] * 4


@pytest.mark.parametrize(
    ("text", "eps"),
    [
        ("8/255", 8 / 255),
        (" 8 / 255", 8 / 255),
        ("0.031", 0.031),
        ("1e-2", 0.01),
        ("0.5/255", 0.5 / 255),
        ("8./255.", 8 / 255),
    ],
)
def test_radii_as_typed(text, eps):
    assert parse_eps(text, "linf") == eps


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("8", "did you mean 8/255"),
        ("1", "1/255"),
        ("-0.1", "negative"),
        ("-8/255", "negative"),
        ("nan", "finite"),
        ("1/0", "Cannot read"),
        ("big", "Cannot read"),
    ],
)
def test_bad_radii(text, says):
    with pytest.raises(UserError, match=says):
        parse_eps(text, "linf")


def test_a_printed_radius_reads_back_as_itself():
    assert [format_eps(eps) for eps in (8 / 255, 0.031, 0.2, 0.0)] == ["8/255", "0.031", "0.2", "0"]
    assert all(parse_eps(format_eps(level / 255), "l2") == level / 255 for level in range(600))
