"""Searches in L2 that cross the decision boundary first, and then follow it back towards the image.

A network that thresholds its input is flat within most of the ball, so runs that stay inside it do not see the few
large changes that would fool it.
"""

import torch
from torch import Tensor

from rvbench.attacks.ascent import input_gradient
from rvbench.attacks.cascade.pairs import Pairs
from rvbench.attacks.minimal_distance.descent import Nearest
from rvbench.attacks.minimal_distance.geometry import L2, TINY, dot
from rvbench.core.norms import NORMS
from rvbench.core.threat import per_image

_IMAGES, _STEPS = 12, 80
_NEWTON_STEPS = 10  # these moves take many pixels to an end of [0, 1], where a rough solution falls short
_OVERSHOOT, _MOST_PULL, _BACK = 1.05, 0.1, 0.9  # FAB's eta, alpha_max and beta


def follow_boundary(pairs: Pairs, patience: int) -> None:
    """Take the nearest images a few at a time, since these runs are long and transfer spreads what they find."""
    state = pairs.state
    tried, idle = torch.zeros_like(state.is_active), 0
    while idle < patience:
        ranked, active = state.nearest(len(state)), len(state.active())
        images = ranked[~tried[ranked]][:_IMAGES]
        tried[images] = True
        chosen = pairs.columns(images, 0)
        for part in state.target.batches(len(chosen)):
            _run(pairs, chosen[part])
        idle = idle + 1 if len(state.active()) == active else 0
        if not idle:
            pairs.transfer().to_all()


def _run(pairs: Pairs, chosen: Tensor) -> None:
    """The steps of FAB (Croce and Hein, 2020), on all of an image's targets at once."""
    state, images, length = pairs.state, chosen // pairs.wanted.shape[1], NORMS["l2"].length
    objective = pairs.view.objective(state.y[images], pairs.wanted.flatten()[chosen], state.unit)
    x = state.x[images]
    points, nearest = x, Nearest(x, state.y[images], "l2")
    for _ in range(_STEPS):
        gradient, current = input_gradient(objective, points)
        fooled = current.margin > state.stop_above
        nearest.offer(points, fooled)
        lead = current.loss.to(x) - 2 * state.stop_above
        step = _to_plane(points, gradient, lead)
        direct = _to_plane(x, gradient, lead + dot(gradient, x - points))
        pull = (length(step) / (length(step) + length(direct)).clamp_min(TINY)).clamp(max=_MOST_PULL)
        moved = (points + _OVERSHOOT * step).lerp(x + _OVERSHOOT * direct, per_image(pull))
        points = x.lerp(points, _BACK).where(per_image(fooled), moved).clamp(0, 1)
    inside = state.threat.project(nearest.points, around=x)
    state.offer(images, inside, state.measure(images, inside))


def _to_plane(points: Tensor, gradient: Tensor, lead: Tensor) -> Tensor:
    """The shortest move within [0, 1] that brings a linear function with this value and gradient to 0."""
    size = gradient.abs().amax((1, 2, 3)).clamp_min(1e-37)  # squares of a saturated model's gradient underflow
    uphill = gradient * per_image(-lead.sign() / size)
    return L2(points, _NEWTON_STEPS).linear_solution(uphill, (lead.abs() / size).clamp(max=1e9)).nan_to_num(0.0)
