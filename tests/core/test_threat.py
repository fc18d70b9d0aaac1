from dataclasses import asdict

import pytest
import torch
from scipy.optimize import brentq

from rvbench.attacks import Attack, attacks
from rvbench.core.errors import UserError
from rvbench.core.norms import NORMS
from rvbench.core.radius import format_eps, parse_eps
from rvbench.core.threat import Threat


def test_an_unknown_norm_is_refused_and_a_known_one_is_stored_by_its_name():
    with pytest.raises(UserError, match="Unknown norm 'l3'"):
        Threat("l3", 1)
    assert asdict(Threat("Linf", 0.1)) == {"norm": "linf", "eps": 0.1}


def test_an_attack_refuses_a_norm_that_it_does_not_declare():
    class OnlyL2(Attack):
        norms = ("l2",)

    OnlyL2.require_norm("mine", "l2")
    with pytest.raises(UserError, match="mine works in l2, but the threat is linf"):
        OnlyL2().require_norm("mine", "linf")
    assert Attack.norms == attacks["torchattacks:APGD"].norms == ("linf", "l2")
    assert attacks["torchattacks:PGDL2"].norms == ("l2",)


@pytest.mark.parametrize("name", NORMS)
def test_corners_and_window_proposals_stay_inside(name):
    norm, x = NORMS[name], (torch.rand(20, 3, 6, 6) * 1.4 - 0.2).clamp(0, 1)
    threat = Threat(name, norm.default_eps)
    corner = norm.corner(x, torch.randn_like(x), threat.eps)
    proposal = norm.window_proposal(x, corner, (slice(None), slice(None), slice(1, 4), slice(2, 5)), threat.eps)
    assert threat.contains(corner, x).all() and threat.contains(proposal, x).all()
    assert (proposal != corner).flatten(1).any(1).all()


@pytest.mark.parametrize("name", NORMS)
def test_the_widest_radius_reaches_from_black_to_white(name):
    white = torch.ones(1, 1, 12, 5) if name == "l0" else torch.ones(1, 3, 4, 5)
    assert NORMS[name].widest_eps(60) == pytest.approx(NORMS[name].length(white).item(), rel=2e-3)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("exact", [False, True])
def test_projection_lands_inside_and_leaves_inside_points_alone(norm, exact):
    for _ in range(50):
        x = (torch.rand(5, 3, 4, 7) * 1.4 - 0.2).clamp(0, 1)
        threat = Threat(norm, 10 ** (-3 * torch.rand(()).item()) * 0.9)
        if NORMS[norm].is_sparse:
            threat = Threat(norm, 100 * threat.eps if norm == "l1" else round(40 * threat.eps))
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
