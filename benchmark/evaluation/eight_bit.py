"""The goal of points that an image file can hold, for an attack that does not know it."""

import math

import torch
from torch import Tensor

from rvbench.attacks.ascent import cosine_steps
from rvbench.attacks.gradients.boundary import Boundary
from rvbench.attacks.gradients.safe_backward import gradient_errors
from rvbench.core.eight_bit import LEVELS, reachable, rounded
from rvbench.core.errors import UserError
from rvbench.core.norms import NORMS
from rvbench.core.precision import true_float32
from rvbench.core.radius import format_eps
from rvbench.core.target import Target
from rvbench.core.threat import Threat
from rvbench.data.images import Images

STEPS, RANDOM_ROUNDINGS = 30, 20


def require_eight_bit(images: Images) -> None:
    for rows in images.slices(1024):
        levels = images[rows][0] * LEVELS
        if (levels - levels.round()).abs().max() > 1e-4:
            raise UserError(
                "--8bit needs 8-bit images, but these have values between the 256 levels. Round them first, as "
                "(x * 255).round() / 255 does."
            )


def require_a_level(threat: Threat) -> None:
    if threat.eps and not reachable(threat).eps:
        raise UserError(f"No 8-bit image differs from another by as little as {threat.eps:g}. Give at least 1/255.")


def report_radius(target: Target, threat: Threat) -> None:
    """A decimal such as 0.031 is usually meant as 8/255, but allows one level less."""
    allowed = reachable(threat).eps
    message = f"In 8 bits, the radius {threat.eps:g} allows no more than {format_eps(allowed)}."
    if allowed < 0.97 * threat.eps:
        target.warn("radius_rounded", f"{message} Give whole levels, like --eps 8/255.")
    elif threat.norm == "linf" and not math.isclose(allowed, threat.eps):
        target.note("radius_rounded", message)


@torch.no_grad()
def onto_grid(target: Target, points: Tensor, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    """An attack's points in 8 bits. Where rounding undoes a success, the search goes on among the 8-bit points.

    Attacks on a randomised model do not stop at the boundary, so their points are only rounded.
    """
    result = rounded(points, x, threat)
    if target.randomized:
        return result
    with true_float32(x.device), gradient_errors(ignored=False):
        for part in target.batches(len(x)):
            logits, alarm = target.guarded(points[part])
            boundary = Boundary.of(target, x[part], y[part], threat)
            succeeded = (logits.argmax(1) != y[part]) & (alarm <= 0)
            rows = (succeeded & ~boundary.fools(result[part], y[part])).nonzero().flatten() + part.start
            if len(rows):
                result[rows] = _search_grid(boundary, points[rows], x[rows], y[rows], threat)
    return result


def _search_grid(boundary: Boundary, start: Tensor, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    """Gradients are taken at 8-bit points, and move an unrounded one, so that steps below one level add up."""
    ball, points = reachable(threat).around(x, exact=True), start
    best, found = rounded(start, x, threat), torch.zeros_like(y, dtype=torch.bool)

    def offer(candidates: Tensor, fooled: Tensor) -> bool:
        best[fooled & ~found] = candidates[fooled & ~found]
        return bool(found.logical_or_(fooled).all())

    # In L1 and L0 a direction has an L2 length of 1, which is as far as one value can move.
    unit = min(threat.eps, 1.0) if NORMS[threat.norm].is_sparse else threat.eps
    for size in cosine_steps(STEPS, 0.25, 0.01) if boundary.source else ():
        slope = boundary.slope(candidates := rounded(points, x, threat), y, None)
        if offer(candidates, slope.fooled):
            return best
        points = ball.project(points + size * unit * threat.direction(slope.gradient))
    for _ in range(RANDOM_ROUNDINGS):  # these need no gradient
        noise = (torch.rand_like(x) - 0.5) * (start != x) / LEVELS
        candidates = rounded(ball.project(start + noise), x, threat)
        if offer(candidates, boundary.fools(candidates, y)):
            break
    return best
