"""Parameter-free Adaptive Auto Attack: directed starts (ADI), spent on the images nearest to being fooled (OSD)."""

import math
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from rvbench.attacks.ascent import LossAndMargin, cosine_steps, search
from rvbench.attacks.base import Attack, attacks
from rvbench.attacks.best_points import SAFE_MARGIN, BestPoints
from rvbench.attacks.losses import logit_of, margin, rivals, without_class
from rvbench.core.errors import UserError
from rvbench.core.method import Profiles
from rvbench.core.norms import NORMS
from rvbench.core.target import Target
from rvbench.core.threat import Threat


class Round(NamedTuple):
    share: float  # of the survivors that each restart attacks
    start_steps: int
    steps: int
    restarts: int = 1


NORMAL_ROUNDS = (
    *(Round(1, 0, 8), Round(1, 7, 15), Round(1, 7, 15)),
    *(Round(0.7, 7, 32), Round(0.6, 7, 37), Round(0.5, 7, 37), Round(0.4, 7, 42), Round(0.3, 7, 47)),
    *(Round(0.2, 7, 52), Round(0.1, 7, 57), Round(0.1, 7, 57, 4), Round(0.065, 7, 62, 4), Round(0.03, 7, 67, 50)),
)
# For models that the start steps alone often fool.
BIAS_ROUNDS = (
    *NORMAL_ROUNDS[:3],
    *(Round(1, 10, 15, 10), Round(1, 15, 20), Round(1, 15, 25), Round(1, 10, 20), Round(1, 10, 25)),
    *(Round(1, 10, 28), Round(1, 10, 30), Round(0.8, 10, 35, 5), Round(0.5, 10, 45, 5), Round(0.5, 10, 55, 20)),
)
_BUDGET = 1000  # gradients for each image; beyond it, restarts are short
_LEAST_EVIDENCE = 10  # successes; the sign of a sum over fewer is mostly chance


@attacks.register("pf_a3")
class PFA3(Attack):
    """Many short restarts from directed starts, spent on the images that are nearest to being fooled."""

    citation = "Liu et al., CVPR 2022"
    pooled: ClassVar[bool] = True
    shard_size: ClassVar[int] = 1024

    floor: float = 0.01  # the share of all images below which nothing is discarded; published: 100 of 10,000
    restarts: int = 60  # the most in one round; the published schedule never has more
    draws: int = 10  # gradients averaged over a randomised model

    profiles: ClassVar[Profiles] = {"quick": {"restarts": 4}}

    def __post_init__(self) -> None:
        self.require_positive("restarts", "draws")
        if self.floor > 1:
            raise UserError(f"The setting floor is a share of the images, so at most 1, not {self.floor}.")

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        return RestartSchedule(self, target, x, y, threat).run()

    def expected_passes(self, target: Target) -> int:
        passes = sum(
            share * min(restarts, self.restarts) * (start_steps + steps + 1)
            for share, start_steps, steps, restarts in NORMAL_ROUNDS
        )
        return round(passes) * (self.draws if target.randomized else 1)


def round_plan(number: int, *, bias_mode: bool, classes: int, surviving: float) -> Round:
    """`surviving` is the share of all images that are not yet broken."""
    plan = (BIAS_ROUNDS if bias_mode else NORMAL_ROUNDS)[number]
    if classes > 100:
        restarts = 32 if number == 12 and not bias_mode else plan.restarts + 1
        plan = plan._replace(steps=plan.steps + 10, restarts=restarts)
    return plan._replace(share=1, restarts=plan.restarts + 10) if surviving < 0.1 else plan


def step_sizes(start_steps: int, steps: int) -> list[float]:
    return [1.0] * start_steps + cosine_steps(steps + 1, 1.0, 0.1 if steps <= 10 else 0.001)[:steps]


def most_promising(best: BestPoints, share: float, floor: int) -> Tensor:
    """The survivors nearest to the boundary, which on a randomised model may lie on either side of it."""
    rows = best.active()
    nearest_first = best.margins[rows].abs().argsort(stable=True)
    return rows[nearest_first[: max(floor, int(share * len(rows)))]]


class RestartSchedule:
    """The restarts on one shard of images, and the statistics that decide their directions and lengths."""

    def __init__(self, attack: PFA3, target: Target, x: Tensor, y: Tensor, threat: Threat) -> None:
        self.target, self.x, self.y, self.threat, self.draws = target, x, y, threat, attack.draws
        self.floor, self.most_restarts = max(1, math.ceil(attack.floor * len(x))), attack.restarts
        self.best = BestPoints(target, x)
        self.rivals, self.classes = self._rank_classes()
        self.evidence = x.new_zeros(0, 2)  # for each success of round 1: its weights on the label and the new class
        self.fooled_by_start = torch.zeros_like(y, dtype=torch.bool)
        self.gradients = 0

    def run(self) -> Tensor:
        restarts, contenders = 0, len(self.x)
        for number in range(len(NORMAL_ROUNDS)):
            resisting = int((~self.best.fooled).sum())
            contenders = resisting if number == 1 else contenders
            bias_mode = number >= 3 and int(self.fooled_by_start.sum()) >= max(1, 0.05 * contenders)
            surviving = len(self.best.active()) / len(self.x)
            plan = round_plan(number, bias_mode=bias_mode, classes=self.classes, surviving=surviving)
            for _ in range(min(plan.restarts, self.most_restarts)):
                rows = most_promising(self.best, plan.share, self.floor)
                steps = plan.steps if self.gradients < _BUDGET * len(self.x) else 15
                for part in self.target.batches(len(rows), self.draws):
                    weights = self.direction(rows[part], number, restarts, bias_mode)
                    self._restart(rows[part], weights, plan.start_steps, steps, learn=number == 1)
                restarts += number > 0
        return self.best.points

    def direction(self, rows: Tensor, number: int, restarts: int, bias_mode: bool) -> Tensor:
        """The weights w of the logits, whose weighted sum the start steps raise."""
        weights = self.x.new_empty(len(rows), self.classes).uniform_(-1, 1)
        if number < 2:
            return weights
        label_range, rival_weight, cycle = (-0.5, 0.1), 0.8, self.rivals.shape[1]
        if bias_mode:
            label_range = (-0.1, 0.5) if number <= 10 else (0.0, 0.0)
        elif number >= 10:
            label_range, cycle = (-0.8, 0.1), min(cycle, 4) if self.classes <= 10 else cycle
        elif self.classes <= 10 and len(self.evidence) >= _LEAST_EVIDENCE:
            on_label, on_rival = self.evidence.sum(0).tolist()
            label_range, rival_weight = (-0.1, 0.5) if on_label > 0 else label_range, math.copysign(0.8, on_rival)
        scale = max(1, self.classes / 10)
        weights.scatter_(1, self.y[rows, None], scale * float(torch.empty(()).uniform_(*label_range)))
        return weights.scatter_(1, self.rivals[rows, restarts % cycle, None], scale * rival_weight)

    @torch.no_grad()
    def _rank_classes(self) -> tuple[Tensor, int]:
        """Rank each image's wrong classes, at a random corner if its ball is a box, and count the classes."""
        ranked = []
        for part in self.target.batches(len(self.x), self.draws):
            rows, points = torch.arange(part.start, part.stop, device=self.x.device), self.x[part]
            if (norm := NORMS[self.threat.norm]).is_box:
                points = norm.corner(points, torch.randn_like(points), self.threat.eps)
            logits = self.target.draws(points, self.draws)
            self.best.offer(rows, points, margin(logits, self.y[rows]).mean(0))
            classes = logits.shape[-1]
            ranked.append(rivals(logits.mean(0), self.y[rows], 9 if classes <= 10 else 14 if classes <= 100 else 20))
        return torch.cat(ranked), classes

    def _restart(self, rows: Tensor, weights: Tensor, start_steps: int, steps: int, *, learn: bool) -> None:
        y, resisted, step = self.y[rows], ~self.best.fooled[rows], 0

        def objective(points: Tensor, live: Tensor) -> LossAndMargin:
            nonlocal step
            logits = self.target.draws(points, self.draws)
            margins = margin(logits, y[live]).mean(0)
            if 0 < step <= start_steps:
                self.fooled_by_start[rows[live]] |= resisted[live] & (margins > SAFE_MARGIN)
            loss = (weights[live] * logits).sum(-1).mean(0) if step < start_steps else margins
            step, self.gradients = step + 1, self.gradients + len(live)
            return LossAndMargin(loss, margins.detach())

        ball, eps = self.threat.around(self.x[rows], exact=True), self.threat.eps
        start = ball.project(ball.x + torch.empty_like(ball.x).uniform_(-eps, eps))
        found = search(objective, ball, start, step_sizes(start_steps, steps), stop_above=self.best.stop_above)
        self.best.offer(rows, found.point, found.margin)
        if learn and (won := resisted & (found.margin > SAFE_MARGIN)).any():
            with torch.no_grad():
                reached = without_class(self.target.draws(found.point[won], self.draws).mean(0), y[won]).argmax(1)
            seen = torch.stack([logit_of(weights[won], y[won]), logit_of(weights[won], reached)], 1)
            self.evidence = torch.cat([self.evidence, seen])
