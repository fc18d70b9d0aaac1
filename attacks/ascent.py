"""The step loop that gradient attacks and adversarial training share."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rvbench.attacks.gradients.safe_backward import gradient_errors_are_ignored
from rvbench.attacks.losses import Loss, cross_entropy, margin
from rvbench.core.devices import is_out_of_memory
from rvbench.core.target import Target
from rvbench.core.threat import Ball, Threat, per_image


class LossAndMargin(NamedTuple):
    """Each point has a `loss` to raise, and a `margin` that is above 0 exactly where the attack has succeeded."""

    loss: Tensor
    margin: Tensor


# Called with points and their rows in the original batch, which shrinks as points succeed.
Objective = Callable[[Tensor, Tensor], LossAndMargin]


class Search(NamedTuple):
    """Each row's best point and its margin, and its highest loss."""

    point: Tensor
    margin: Tensor
    best_loss: Tensor


def expected_loss(target: Target, y: Tensor, loss: Loss = cross_entropy, draws: int = 1) -> Objective:
    """`loss` on the target's logits, averaged over `draws` if it is randomised (EOT)."""

    def objective(points: Tensor, rows: Tensor) -> LossAndMargin:
        logits = target.draws(points, draws)
        return LossAndMargin(loss(logits, y[rows]).mean(0), margin(logits.detach(), y[rows]).mean(0))

    return objective


def input_gradient(objective: Objective, points: Tensor, rows: Tensor | None = None) -> tuple[Tensor, LossAndMargin]:
    """The gradient is zero where the model gives none or a NaN, so that a point never turns into NaN.

    The inspection of the model has already warned of both. `gradient_errors` says what becomes of an error.
    """
    points = points.detach().requires_grad_()
    rows = torch.arange(len(points), device=points.device) if rows is None else rows
    found, gradient = None, None
    try:
        with torch.enable_grad():
            found = objective(points, rows)
            if found.loss.requires_grad:
                gradient = torch.autograd.grad(found.loss.sum(), points, allow_unused=True)[0]
    except Exception as error:  # a backward that a user wrote can raise anything
        if is_out_of_memory(error) or not gradient_errors_are_ignored():
            raise
    if found is None:
        with torch.no_grad():  # an error that has nothing to do with gradients comes again here
            found = objective(points.detach(), rows)
    current = LossAndMargin(found.loss.detach(), found.margin.detach())
    return torch.zeros_like(points) if gradient is None else gradient.nan_to_num(0.0), current


def gradient_of(values: Tensor, points: Tensor, *, again: bool = True) -> Tensor:
    """Of values that are computed already, and likewise without NaN. With `again`, more can be taken from that pass."""
    if not values.requires_grad:
        return torch.zeros_like(points)
    return torch.autograd.grad(values.sum(), points, retain_graph=again, materialize_grads=True)[0].nan_to_num(0.0)


def without_component(v: Tensor, along: Tensor) -> Tensor:
    """Each image of `v` minus its projection on the same image of `along`."""
    unit = Threat("l2", 1.0).direction(along)
    return v - (v * unit).sum((1, 2, 3), keepdim=True) * unit


def ascend(
    objective: Objective, ball: Ball, start: Tensor, step_sizes: Sequence[float], *, smoothing: float = 0.0
) -> Tensor:
    """The last iterate of projected gradient ascent.

    Step sizes are fractions of eps. `smoothing` is the decay of a running sum of gradients, which steadies noisy ones.
    """
    threat, points, velocity = ball.threat, start, start.new_zeros(())
    for size in step_sizes:
        gradient, _ = input_gradient(objective, points)
        if smoothing:
            scale = per_image(gradient.abs().mean((1, 2, 3))).clamp_min(1e-37)
            gradient = velocity = smoothing * velocity + gradient / scale
        points = ball.project(points.add(threat.direction(gradient), alpha=size * threat.eps))
    return points


def search(
    objective: Objective,
    ball: Ball,
    start: Tensor,
    step_sizes: Sequence[float],
    *,
    momentum: float = 0.0,
    smoothing: float = 0.0,
    stop_above: float = 0.0,
) -> Search:
    """Like `ascend`, but keeps each row's highest-margin point, and drops a row once its margin is above `stop_above`.

    `momentum` is the share of the previous move that is repeated, as in APGD. `smoothing` is the decay of a running
    sum of gradients, which steadies noisy ones.
    """
    threat, points, previous = ball.threat, start, start
    rows = torch.arange(len(start), device=start.device)
    best, best_margin = start.clone(), start.new_full((len(start),), -torch.inf)
    best_loss = best_margin.clone()
    velocity = torch.zeros_like(start) if smoothing else start

    for step in range(len(step_sizes) + 1):
        if step < len(step_sizes):
            gradient, current = input_gradient(objective, points, rows)
        else:
            with torch.no_grad():
                current = objective(points, rows)
        loss, margins = current.loss.float(), current.margin.float()
        best_loss[rows] = torch.fmax(best_loss[rows], loss)
        improved = margins > best_margin[rows]
        if len(rows) == len(start):
            torch.where(per_image(improved), points, best, out=best)
        else:
            best[rows] = torch.where(per_image(improved), points, best[rows])
        best_margin[rows] = torch.where(improved, margins.to(best_margin), best_margin[rows])
        if step == len(step_sizes):
            break

        active = (~(best_margin[rows] > stop_above)).nonzero().flatten()
        if not len(active):
            break
        if len(active) < len(rows):
            rows, ball, points, gradient = rows[active], ball[active], points[active], gradient[active]
            previous = previous[active] if momentum else points
            velocity = velocity[active] if smoothing else points
        if smoothing:
            scale = per_image(gradient.abs().mean((1, 2, 3))).clamp_min(1e-37)
            gradient = velocity = smoothing * velocity + gradient / scale
        moved = ball.project(points.add(threat.direction(gradient), alpha=step_sizes[step] * threat.eps))
        if momentum and step:
            moved = ball.project(moved.lerp_(2 * points - previous, momentum))
        previous, points = points, moved
    return Search(best, best_margin, best_loss)


def cosine_steps(steps: int, first: float, last: float = 0.0) -> list[float]:
    return [last + (first - last) * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]


def geometric_steps(steps: int, first: float, last: float) -> list[float]:
    return [first * (last / first) ** (step / max(1, steps - 1)) for step in range(steps)]
