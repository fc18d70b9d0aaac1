"""The search: descend to the nearest boundary that gradients show, then let cascade look inside each distance."""

from dataclasses import replace

import torch
from torch import Tensor

from rvbench.attacks.cascade.attack import cascade
from rvbench.attacks.cascade.problem import Task
from rvbench.attacks.cascade.schedule import Schedule
from rvbench.attacks.gradients.boundary import Boundary
from rvbench.attacks.losses import rivals
from rvbench.attacks.minimal_distance.descent import Nearest, bisect, descend
from rvbench.attacks.minimal_distance.geometry import GEOMETRIES, TINY, dot
from rvbench.core.errors import UserError
from rvbench.core.model import eval_mode, frozen
from rvbench.core.norms import NORMS
from rvbench.core.radius import parse_norm
from rvbench.core.target import Target
from rvbench.core.threat import Threat, per_image

STEPS = 64
RANKED = 9  # the likeliest wrong classes, whose boundaries are estimated
TRIALS, TRIAL_SHARE = 2, 0.12  # the nearest of those get a short run each, with this share of the steps
LONG_SHARE, REFINING_SHARE, REFINING_RATE = 0.35, 0.2, 0.3
DISTANT_STARTS = 16
INSIDE, DEEPER, DEEPEST = 0.99, 6, 0.5  # cascade searches within such a share of each distance,
LAST_GAIN, PATIENCE = 0.004, 4  # until the distances have fallen by less than this on average, in so many turns
MOST_TURNS = 24
# A small gain on one image seldom changes the accuracy at a given radius, so it is worth fewer passes than usual.
SCHEDULE = Schedule(price=1500, promise=0.1, least_patience=500, earned_patience=0, rough_norms=("l1", "l0"))


def nearest_adversarial(target: Target, x: Tensor, y: Tensor, norm: str, steps: int = STEPS) -> Tensor:
    """For each image, the nearest point found that is misclassified, and accepted if there is a detector.

    The image itself is returned if nothing was found, or if it is wrong or rejected as it is. The lengths of the
    descents are shares of `steps`. Randomness comes from torch's global generator.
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
    target.ledger.notes[:] = [note for note in target.ledger.notes if note.code != "settling"]  # of single turns
    return points


def _search_batch(target: Target, x: Tensor, y: Tensor, norm: str, steps: int) -> Tensor:
    logits, alarm = target.guarded(x)
    right = (logits.argmax(1) == y) & (alarm <= 0)
    if not right.any():
        return x
    target = replace(target, num_classes=logits.shape[1])
    nearest = Nearest(x[right], y[right], norm)
    boundary = Boundary.of(target, nearest.x, nearest.y, Threat(norm, NORMS[norm].default_eps))
    if boundary.source:
        _gradient_search(boundary, nearest, logits[right], steps)
    if len(missed := (~nearest.found).nonzero().flatten()):
        _offer_distant_points(target, boundary, rest := nearest[missed], x)
        nearest[missed] = rest
    bisect(boundary, nearest, 0.5 if boundary.source else 0, 4)
    rows, shares = nearest.found.nonzero().flatten(), torch.full_like(nearest.distances, INSIDE)
    history = [nearest.distances]
    for _ in range(MOST_TURNS):
        if not len(rows := rows[nearest.distances[rows] > (norm == "l0")]):
            break
        _look_inside(target, boundary, nearest, rows, shares[rows], steps)
        has_gained = nearest.distances < history[-1]
        shares = shares.pow(DEEPER).clamp(min=DEEPEST).where(has_gained, INSIDE)
        history.append(nearest.distances)
        if (history[-PATIENCE - 1 :][0] / nearest.distances).log().nanmean() < LAST_GAIN:
            break
    bisect(boundary, nearest, 0.97, 4)
    return x.index_put((right,), nearest.points)


def _gradient_search(boundary: Boundary, nearest: Nearest, logits: Tensor, steps: int) -> None:
    """Short runs towards the classes that a linear model puts nearest, and then a long one from the best point."""
    assert boundary.source
    x, y, geometry = nearest.x, nearest.y, GEOMETRIES[nearest.norm](nearest.x)
    if boundary.source.view.kind != "plain":  # the model's own output may be a vote, which ranks no class
        logits = boundary.source.view.forward(x, 1).scores.mean(0)
    classes, starts, lengths = rivals(logits, y, RANKED), [], []
    for lead, gradient in boundary.source.slopes(x, y, classes, 0.0, 1):
        size = gradient.abs().amax((1, 2, 3)).clamp_min(1e-37)  # squares of a saturated model's gradient underflow
        gradient, gain = gradient / per_image(size), (1.001 * (boundary.room - lead.to(x)) / size).clamp(TINY, 1e9)
        starts.append(geometry.linear_solution(gradient.contiguous(), gain))
        reached = dot(starts[-1], gradient) / gain
        lengths.append((NORMS[nearest.norm].length(starts[-1]) / reached).where(reached > 0, torch.inf))
    order, images, ranked = torch.stack(lengths).argsort(0), torch.arange(len(x), device=x.device), torch.stack(starts)
    ends = [
        descend(boundary, nearest, ranked[choice, images], classes[images, choice], 1 + int(TRIAL_SHARE * steps), 1.0)
        for choice in order[:TRIALS]
    ]
    delta = (nearest.points - x).where(per_image(nearest.found), ends[0])
    descend(boundary, nearest, delta, None, 1 + int(LONG_SHARE * steps), REFINING_RATE)


def _look_inside(
    target: Target, boundary: Boundary, nearest: Nearest, rows: Tensor, shares: Tensor, steps: int
) -> None:
    """Attack each of `rows` within a share of its distance, and settle on the boundary again."""
    part, norm = nearest[rows], NORMS[nearest.norm]
    radii = (shares * part.distances).floor().clamp(min=1) if nearest.norm == "l0" else shares * part.distances
    known = norm.projection(part.x, per_image(radii), True)(part.points)
    task = Task(part.x, part.y, Threat(nearest.norm, radii.median().item()), radii, known)
    points = cascade(replace(target, pool=2 * len(rows)), task, SCHEDULE)
    part.offer(points, boundary.fools(points, part.y))
    if len(rows := rows[has_gained := part.distances < nearest.distances[rows]]):
        bisect(boundary, part := part[has_gained], 0, 5)
        if boundary.source:
            descend(boundary, part, part.points - part.x, None, 1 + int(REFINING_SHARE * steps), REFINING_RATE)
        nearest[rows] = part


def _offer_distant_points(target: Target, boundary: Boundary, nearest: Nearest, others: Tensor) -> None:
    """Start from other images, plain ones and noise, which need no gradient to be misclassified."""
    plain = [torch.zeros_like(others[:1]), torch.ones_like(others[:1]), torch.rand_like(others[:1])]
    starts = torch.cat([others[:DISTANT_STARTS], *plain])
    for rows in target.batches(len(starts)):
        logits, alarm = target.guarded(starts[rows])
        for start, scores, level in zip(starts[rows], logits, alarm, strict=True):
            nearest.offer(start.expand_as(nearest.x), (scores.argmax() != nearest.y) & (level <= 0))
    bisect(boundary, nearest, 0, 10)
