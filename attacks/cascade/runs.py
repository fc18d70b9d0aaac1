"""The three ways to improve a batch of arms. Each returns the arms that it worked on, and what each paid."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from rvbench.attacks.ascent import geometric_steps
from rvbench.attacks.cascade.arms import Arms
from rvbench.attacks.cascade.problem import BROKEN, Scores
from rvbench.attacks.cascade.schedule import MOVES
from rvbench.attacks.cascade.starts import start_points
from rvbench.attacks.gradients.sources import Source
from rvbench.attacks.steps import Stepper, linear_optimum
from rvbench.attacks.windows import search_windows
from rvbench.core.threat import per_image

Paid = tuple[Tensor, Tensor]


def gradient_runs(table: Arms, source: Source, chosen: Mapping[str, Tensor], steps: int, draws: int) -> Paid:
    """Run each move on its arms, all in one batch whose size stays the same. Nothing here waits for the device."""
    problem, schedule, is_sparse = table.problem, table.schedule, table.problem.norm.is_sparse
    moves, groups = [MOVES[name] for name in chosen], list(chosen.values())
    steps += round(problem.noisiness * schedule.noisy_steps)
    least_step = problem.noisiness * schedule.noisy_step * (source.view.kind != "orthogonal")

    def column(values: list[float]) -> Tensor:
        return per_image(
            torch.cat([problem.x.new_full(arms.shape, each) for arms, each in zip(groups, values, strict=True)])
        )

    widenings = [move.widening ** (schedule.sparse_widening if is_sparse else 1) for move in moves]
    starts = [
        start_points(table, move.start, arms, widening * problem.radii[arms // table.width])
        for move, arms, widening in zip(moves, groups, widenings, strict=True)
    ]
    points, arms = map(torch.cat, zip(*starts, strict=True))
    images, wanted = arms // table.width, table.wanted.flatten()[arms]
    y, radii, widening = problem.y[images], problem.radii[images], column(widenings)
    first_steps = column([max(move.step, least_step) * (schedule.sparse_step if is_sparse else 1) for move in moves])
    softness = column([move.softness for move in moves]).flatten()
    softness *= torch.empty_like(softness).uniform_(-schedule.jitter, schedule.jitter).exp_()
    softness = softness.where(softness < 1, schedule.sparse_softness * softness) if is_sparse else softness
    smoothings = [max(move.smoothing, schedule.noisy_smoothing * problem.noisiness) for move in moves]
    is_wide = widening > 1 if max(widenings) > 1 else None
    stepper = Stepper(
        problem.threat.norm, problem.x[images], radii, column(smoothings) if max(smoothings) else None, is_wide
    )

    best, kept = points, points.new_full((3, len(points)), -torch.inf, dtype=torch.float32)
    for step in range(steps + 1):
        shown = problem.shown(images, points)
        if step < steps:
            fading = schedule.last_softness ** (step / max(1, steps - 1) * (steps / 20) ** 0.6)
            gradient, lead, margin = source.slope(shown, y, wanted, fading * softness, draws)
        else:
            lead, margin = source.read(shown, y, wanted, draws)
        # The best point of a noisy run is mostly its luckiest, so later ones are favoured.
        is_success = margin > 2 * problem.needed - problem.room + source.view.error
        value = (lead + step * problem.noise).masked_fill(is_success, torch.inf)
        is_better = value > kept[0] if is_wide is None else (value > kept[0]) & ~is_wide.flatten()
        best = shown.where(per_image(is_better), best)
        kept = torch.stack([value, lead, margin]).float().where(is_better, kept)
        if step == steps:
            break
        if is_wide is not None:
            power = max(0.0, 1 - (step + 1) / steps / schedule.wide_share)
            stepper.resize(radii * widening**power)
            is_wide = is_wide if power else None
        cosine = (1 + math.cos(math.pi * step / steps)) / 2
        sizes = cosine * first_steps + (1 - cosine) * schedule.last_step
        if is_sparse:  # where large steps exchange all the changed pixels, so that more must be small
            sizes = first_steps * (schedule.last_step / first_steps) ** (step / steps)
        points = stepper.step(points, gradient, sizes)

    # A run that met only NaN has kept its start, which may lie outside the ball.
    best = best.where(per_image(kept[0] > -torch.inf), problem.x[images])
    is_scored = source.view is table.view and not source.view.error
    return arms, table.enter(arms, best, steps, Scores(kept[1], kept[2]) if is_scored else None)


def linear_steps(table: Arms, source: Source, images: Tensor, *, is_opening: bool) -> Paid:
    """Predict from one forward pass what the best step would gain for each arm, and take the most promising one.

    The opening starts at the images, and keeps the predictions. It leaves out the first arms, which have had a run.
    """
    problem, first = table.problem, int(is_opening)
    x, ends, leads = problem.x[images], [], []
    base, wanted = x if is_opening else problem.points[images], table.wanted[images, first:]
    for lead, gradient in source.slopes(base, problem.y[images], wanted, MOVES["opening"].softness, problem.draws(2)):
        ends.append(linear_optimum(problem.threat.norm, x, gradient, problem.radii[images]))
        leads.append(lead + ((ends[-1] - base) * gradient).sum((1, 2, 3)))
    predicted = torch.stack(leads, 1).float()
    if is_opening:
        table.best[images, first:] = predicted
    columns = predicted.argmax(1)
    points, arms = (
        torch.stack(ends, 1)[torch.arange(len(x), device=x.device), columns],
        images * table.width + first + columns,
    )
    return arms, table.enter(arms, problem.shown(images, points), 1)


def window_runs(table: Arms, images: Tensor, queries: int) -> Paid:
    """Random search from the best points, which needs no gradient."""
    problem = table.problem
    arms, same_draws = images * table.width + problem.columns[images], problem.same_draws()
    wanted, x, radii = table.wanted.flatten()[arms], problem.x[images], problem.radii[images]

    def measure(rows: Tensor, points: Tensor) -> Tensor:
        with same_draws():
            return problem.value(
                problem.scores(table.view, images[rows], wanted[rows], problem.shown(images[rows], points), 1)
            )

    def propose(rows: Tensor, points: Tensor, window: tuple[slice, ...]) -> Tensor:
        return problem.norm.window_proposal(x[rows], points, window, radii[rows])

    areas = geometric_steps(queries, *table.schedule.areas)
    points, _ = search_windows(measure, propose, problem.points[images], areas, BROKEN / 2)
    return arms, table.enter(arms, problem.shown(images, points), 1)
