"""The stages of the search: choose a wrong class, descend towards it, and settle on the boundary."""

from dataclasses import replace

import torch
from torch import Tensor

from rvbench.attacks.gradients.fast_copy import fast_copy
from rvbench.attacks.losses import rivals
from rvbench.attacks.minimal_distance.descent import Nearest, bisect, descend
from rvbench.attacks.minimal_distance.geometry import GEOMETRIES, TINY, dot
from rvbench.attacks.minimal_distance.objective import Objective
from rvbench.core.errors import UserError
from rvbench.core.model import Guarded, eval_mode, frozen
from rvbench.core.norms import NORMS
from rvbench.core.radius import parse_norm
from rvbench.core.target import Target
from rvbench.core.threat import per_image

STEPS = 64
RANKED = 9  # the likeliest wrong classes, whose boundaries are estimated
TRIALS, TRIAL_SHARE = 3, 0.15  # the nearest of those get a short run each, with this share of the steps
REFINING_RATE = 0.3
DISTANT_STARTS = 16


def nearest_adversarial(target: Target, x: Tensor, y: Tensor, norm: str, steps: int = STEPS) -> Tensor:
    """For each image, the nearest point found that is misclassified, and accepted if there is a detector.

    The image itself is returned if nothing was found, or if it is wrong or rejected as it is. `steps` is the number of
    gradients for each image. Randomness comes from torch's global generator.
    """
    norm = parse_norm(norm)
    if target.randomized or getattr(target.model, "randomized", False) is True:
        raise UserError(
            "A randomised model has no minimal distance, because a point fools some of its draws and not others. "
            "Evaluate it at several radii instead."
        )
    if steps < 2:
        raise UserError(f"The search for minimal distances needs at least 2 steps, but was given {steps}.")
    with torch.inference_mode(False), torch.no_grad(), eval_mode(target.model), frozen(target.model):
        points = x.detach().clone()
        for rows in target.batches(len(x)):
            points[rows] = _search_batch(target, x[rows].clone(), y[rows].clone(), norm, steps)
    return points


def _search_batch(target: Target, x: Tensor, y: Tensor, norm: str, steps: int) -> Tensor:
    logits, alarm = target.guarded(x)
    right = (logits.argmax(1) == y) & (alarm <= 0)
    if not right.any():
        return x
    # Images near the boundary can have tiny logits, so a plain one helps to tell their usual size.
    objective = Objective.of(target, torch.cat([logits, target(torch.zeros_like(x[:1]))]), alarm)
    # A fast copy is checked against the logits alone, and a detector may read the layers that it changes.
    fast = objective if isinstance(target.model, Guarded) else replace(objective, target=fast_copy(target, x))
    nearest = Nearest(x[right], y[right], norm)
    has_gradient = any(fast.has_gradient(nearest.x[:count], nearest.y[:count]) for count in (1, len(x)))
    if has_gradient:
        _gradient_search(fast, nearest, logits[right], steps)
        nearest = _confirmed(objective, nearest)
        bisect(objective, nearest, max(0.5, 1 - 2 / steps), 4)  # a longer search ends closer to the boundary
    missed = ~nearest.found
    if missed.any():
        rest = Nearest(nearest.x[missed], nearest.y[missed], norm)
        _distant_search(objective, rest, x, steps // 2 if has_gradient else 0)
        nearest.points[missed] = rest.points
    if not has_gradient or missed.float().mean() > 0.1:
        message = (
            "The model's gradient is missing or led to no misclassified point on many images. Their points come from "
            "bisecting towards other images, so true distances may be far smaller. Check with `cascade` at a radius."
        )
        target.warn("distances_without_gradients", message)
    return x.index_put((right,), nearest.points)


def _gradient_search(objective: Objective, nearest: Nearest, logits: Tensor, steps: int) -> None:
    """Short runs towards the classes that a linear model puts nearest, and then a long one from the best point."""
    x, y, geometry = nearest.x, nearest.y, GEOMETRIES[nearest.norm](nearest.x)
    classes = rivals(logits, y, min(RANKED, max(1, steps // 7)))
    starts, lengths = [], []
    for score, gradient in objective.rival_slopes(x, y, classes):
        size = gradient.abs().amax((1, 2, 3)).clamp_min(1e-37)  # squares of a saturated model's gradient underflow
        gradient, gain = gradient / per_image(size), (-1.001 * score / size).clamp(TINY, 1e9)
        starts.append(geometry.linear_solution(gradient, gain))
        reached = dot(starts[-1], gradient) / gain
        lengths.append((NORMS[nearest.norm].length(starts[-1]) / reached).where(reached > 0, torch.inf))
    order, images = torch.stack(lengths).argsort(0), torch.arange(len(x), device=x.device)
    ranked, steps = torch.stack(starts), steps - len(starts)
    delta, first_rate = ranked[order[0], images], 1.0
    if len(order) > 1:
        trials, trial_steps = order[:TRIALS], round(TRIAL_SHARE * steps)
        ends = [
            descend(objective, nearest, ranked[choice, images], classes[images, choice], trial_steps, 1.0)
            for choice in trials
        ]
        delta = (nearest.points - x).where(per_image(nearest.found), ends[0])
        steps, first_rate = steps - len(trials) * trial_steps, REFINING_RATE
    descend(objective, nearest, delta, None, steps, first_rate)


def _confirmed(objective: Objective, proposed: Nearest) -> Nearest:
    """The points as the model itself judges them, rather than its fast copy. One that fails is moved further out."""
    nearest = Nearest(proposed.x, proposed.y, proposed.norm)
    for stretch in (0, 1e-3, 1e-2):
        points = proposed.points.lerp(proposed.x, -stretch).clamp_(0, 1)
        nearest.offer(points, objective.fools(points, proposed.y))
        if torch.equal(nearest.found, proposed.found):
            break
    return nearest


def _distant_search(objective: Objective, nearest: Nearest, others: Tensor, steps: int) -> None:
    """Start from other images, plain ones and noise, which need no gradient to be misclassified."""
    plain = [torch.zeros_like(others[:1]), torch.ones_like(others[:1]), torch.rand_like(others[:1])]
    starts = torch.cat([others[:DISTANT_STARTS], *plain])
    for rows in objective.target.batches(len(starts)):
        logits, alarm = objective.target.guarded(starts[rows])
        for start, scores, level in zip(starts[rows], logits, alarm, strict=True):
            fooled = objective.fooled_by(scores.expand(len(nearest.y), -1), level, nearest.y)
            nearest.offer(start.expand_as(nearest.x), fooled)
    bisect(objective, nearest, 0, 12 if steps else 16)
    if steps:
        descend(objective, nearest, nearest.points - nearest.x, None, steps, 1.0)
