"""The step loop of gradient attacks in L1 and L0, where a search must choose its pixels as well as move them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rvbench.attacks.ascent import Objective, input_gradient
from rvbench.core.norms import NORMS
from rvbench.core.norms.sparse import room_towards
from rvbench.core.threat import Threat, per_image

_L1_STEP = 12  # the L2 length of a step of size 1, in square roots of the radius; most of it is projected away
_WIDE_SHARE = 0.75  # of a run that starts on a wider ball, the steps in which that ball shrinks to the real one


class SparseSearch(NamedTuple):
    """Each row's point with the highest margin, that margin, its highest loss, and its last point."""

    point: Tensor
    margin: Tensor
    best_loss: Tensor
    last: Tensor


def sparse_search(
    objective: Objective,
    threat: Threat,
    x: Tensor,
    start: Tensor,
    step_sizes: Sequence[float],
    *,
    widening: float = 1.0,
    stop_above: float = math.inf,
) -> SparseSearch:
    """Raise `objective` from `start`, and drop a row once its margin is above `stop_above`.

    In L1 a step follows the gradient and is projected. In L0 that would rarely displace a changed pixel, so each point
    is the best corner for a running mean of the gradients, in which the step size is the newest one's weight. In both,
    a size of 1 or more goes to the best corner for the gradient alone. With `widening`, the run starts on a ball that
    many times as large (after Croce and Hein, 2021), whose points do not count.
    """
    norm, rows = NORMS[threat.norm], torch.arange(len(x), device=x.device)
    best, last, lowest = x.clone(), x.clone(), start.new_full((len(x),), -torch.inf)
    best_margin, best_loss = lowest.clone(), lowest.clone()
    points, mean, radius = start, torch.zeros_like(start), threat.eps * widening
    for step in range(len(step_sizes) + 1):
        if step < len(step_sizes):
            gradient, current = input_gradient(objective, points, rows)
        else:
            with torch.no_grad():
                current = objective(points, rows)
        if radius == threat.eps:
            margins = current.margin.float()
            best[rows] = points.where(per_image(margins > best_margin[rows]), best[rows])
            best_margin[rows] = best_margin[rows].fmax(margins)
            best_loss[rows] = best_loss[rows].fmax(current.loss.float())
            active = ~(margins > stop_above)
            if step == len(step_sizes) or not active.all():
                last[rows] = points
                if step == len(step_sizes) or not active.any():
                    break
                rows, x, points, gradient, mean = (each[active] for each in (rows, x, points, gradient, mean))
        size = step_sizes[step]
        radius = threat.eps * widening ** max(0.0, 1 - (step + 1) / (_WIDE_SHARE * len(step_sizes)))
        if threat.norm == "l0" or size >= 1:
            mean = mean.lerp(threat.direction(gradient), min(size, 1.0) if step else 1.0)
            points = norm.corner(x, mean, radius)
        else:
            # No part of the step is spent on values that are already at an end of [0, 1].
            slopes = gradient * (room_towards(points, gradient) > 0)
            # Networks that threshold their input are flat where a change would pay, so wide runs favour small slopes.
            direction = threat.direction(slopes.sign() * slopes.abs().sqrt() if widening > 1 else slopes)
            points = norm.projection(x, radius, True)(points.add(direction, alpha=size * _L1_STEP * threat.eps**0.5))
    return SparseSearch(best, best_margin, best_loss, last)


def falling_steps(steps: int, first: float = 0.7, last: float = 0.03) -> list[float]:
    return [first * (last / first) ** (step / max(1, steps - 1)) for step in range(steps)]
