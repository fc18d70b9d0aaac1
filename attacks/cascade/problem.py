"""The images under attack, and the best point so far for each."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rvbench.attacks.cascade.schedule import Schedule
from rvbench.attacks.gradients.goals import Goal
from rvbench.attacks.gradients.views import View
from rvbench.core.eight_bit import rounded
from rvbench.core.norms import NORMS
from rvbench.core.seeds import draw_seed, seeded
from rvbench.core.target import Target
from rvbench.core.threat import Threat, per_image

BROKEN = 1e6  # the value of a point that succeeds


class Task(NamedTuple):
    x: Tensor
    y: Tensor
    threat: Threat  # its radius is a usual one, with which gradients are tried
    radii: Tensor  # of each image
    known: Tensor  # the points from which the first runs start


class Scores(NamedTuple):
    lead: Tensor  # of the wanted class, in the view that ranks the arms
    margin: Tensor  # of the model itself, which is above 0 where the goal is met


class Problem:
    """The `real` view decides which images are broken. A randomised model changes the scores, and nothing else."""

    def __init__(self, target: Target, real: View, task: Task, schedule: Schedule) -> None:
        self.target, self.real, self.schedule = target, real, schedule
        self.x, self.y, self.threat, self.known = task.x, task.y, task.threat, task.known
        self.norm, self.radii = NORMS[task.threat.norm], per_image(task.radii)
        draws = schedule.ratings // 2
        with torch.no_grad():
            parts = [(real.forward(self.x[part], draws), self.y[part]) for part in target.batches(len(self.x), draws)]
        self.clean_logits = torch.cat([outputs.logits.mean(0) for outputs, _ in parts])
        self.goal = Goal.of(target, self.clean_logits, self.y)
        margins = torch.cat([self.goal.margin(*part) for part in parts], 1).float()
        self.clean_margins, self.room = margins.mean(0), self.goal.room(target)
        self.noise = margins.var(0).mean().sqrt().item() if target.randomized else 0.0
        self.noisiness = min(1.0, self.noise / self.goal.unit / schedule.very_noisy)

        self.points, self.margins = self.x.clone(), self.clean_margins.clone()
        self.values = torch.full_like(self.margins, -torch.inf)
        self.columns = torch.zeros_like(self.y)  # of the arm that found each best point

    @property
    def needed(self) -> float:
        return self.room + self.schedule.settled * self.noise

    @property
    def is_broken(self) -> Tensor:
        return self.margins > self.needed

    def left(self) -> Tensor:
        return (~self.is_broken).nonzero().flatten()

    def draws(self, most: int) -> int:
        return 1 + round((most - 1) * self.noisiness)

    @torch.no_grad()
    def allow_for_batch_effects(self, *, measured: bool = True) -> None:
        """Ask for a wider margin where it depends on the rest of the batch, as under dynamic quantisation."""
        shift, count = torch.inf, min(4, len(self.x) // 2)
        if count and not self.target.randomized:
            if measured:
                alone = self.goal.margin(self.real.forward(self.x[:count], 1), self.y[:count])[0]
                shift = (alone - self.clean_margins[:count]).abs().max().item()
            self.room = max(self.room, min(3 * shift, 0.1 * self.goal.unit))

    def shown(self, images: Tensor, points: Tensor) -> Tensor:
        """What the model gets of `points`. A run keeps them unrounded, so that steps below one level add up."""
        return rounded(points, self.x[images], self.threat) if self.target.eight_bit else points

    def same_draws(self) -> Callable[[], AbstractContextManager]:
        """Makes blocks in which the model draws the same numbers, so that luck cancels between two points."""
        return partial(seeded, draw_seed()) if self.target.randomized else nullcontext

    @torch.no_grad()
    def scores(self, view: View, images: Tensor, wanted: Tensor, points: Tensor, draws: int) -> Scores:
        y, outputs = self.y[images], view.forward(points, draws)
        margins = self.goal.margin(self.real.forward(points, draws) if view.error else outputs, y)
        mean = margins.mean(0).float()
        if self.noise and len(margins) >= self.schedule.ratings // 2:  # a point may also be quieter than others
            mean *= self.noise / margins.std(0).clamp_min(self.schedule.quietest * self.noise)
        return Scores(view.lead(self.goal, outputs, y, wanted).float(), mean)

    def value(self, scores: Scores) -> Tensor:
        """What orders the points of an image. The lead decides between equal margins, as behind a vote."""
        values = scores.margin / self.goal.unit + 1e-3 * (scores.lead / self.goal.unit).asinh()
        return values.nan_to_num(-torch.inf).masked_fill(scores.margin > self.needed, BROKEN)

    def offer(self, images: Tensor, columns: Tensor, points: Tensor, scores: Scores, held: Scores | None) -> None:
        """Keep the points that beat their image's best. For a noisy model, that has scored `held` on the same draws.

        An image may appear several times. Nothing here waits for the device.
        """
        values = self.value(scores)
        ranks, to_beat = (values, self.values[images]) if held is None else (values - self.value(held), -1e-30)
        highest = torch.full_like(self.values, -torch.inf).scatter_reduce_(0, images, ranks, "amax")
        is_best = (ranks > to_beat) & (ranks == highest[images]) & ~self.is_broken[images]
        rows = torch.arange(len(images), device=images.device).where(is_best, -1)
        winners = torch.full_like(self.y, -1).scatter_reduce_(0, images, rows, "amax")[images]
        self.points[images] = points[winners].where(per_image(winners >= 0), self.points[images])
        for kept, offered in ((self.margins, scores.margin), (self.values, values), (self.columns, columns)):
            kept[images] = offered[winners].where(winners >= 0, kept[images])
