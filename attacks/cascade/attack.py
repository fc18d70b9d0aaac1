from typing import Literal

import torch
from torch import Tensor

from rvbench.attacks.base import Attack, attacks
from rvbench.attacks.cascade.arms import Arms
from rvbench.attacks.cascade.problem import Problem, Task
from rvbench.attacks.cascade.remarks import remark_on
from rvbench.attacks.cascade.schedule import SCHEDULES, Schedule
from rvbench.attacks.cascade.search import Search
from rvbench.attacks.gradients.fast_copy import drop_fast_copy, drop_half_copies, fast_copy
from rvbench.attacks.gradients.partial_gradient import has_partial_gradient
from rvbench.attacks.gradients.safe_backward import gradient_errors
from rvbench.attacks.gradients.sources import Source, source_of, useful_views
from rvbench.attacks.gradients.views import plain_view
from rvbench.core.devices import attempt
from rvbench.core.target import Target
from rvbench.core.threat import Threat


@attacks.register("cascade")
class Cascade(Attack):
    """Spends its passes where an image is about to fall, for as long as more passes pay."""

    citation = "rvbench"
    version = 4
    shard_size = 1024
    pooled = True
    knows_detector = True
    knows_goals = True
    allows_for_rounding = True
    norms = ("linf", "l2", "l1", "l0")

    effort: Literal["standard", "thorough"] = "standard"  # thorough: the same search with a larger budget

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        task = Task(x, y, threat, x.new_full((len(x),), threat.eps), x)
        return cascade(target, task, self.schedule()) if threat.eps else x

    def schedule(self) -> Schedule:
        return SCHEDULES[self.effort]

    def expected_passes(self, target: Target) -> int:
        return (450 if target.randomized else 50) + self.schedule().least_budget


def cascade(target: Target, task: Task, schedule: Schedule) -> Tensor:
    """The best point for each image. A search that a faster copy of the model has misled is repeated without it."""
    with gradient_errors(ignored=False):  # it searches only on views whose gradient it has tried
        if len(task.x) <= schedule.trial_images and (problem := attempt(lambda: _first_try(target, task, schedule))):
            return problem.points
        while True:
            remarks = list(target.ledger.notes), dict(target.ledger.warnings)
            problem = _search(target, task, schedule)
            if target.ledger.non_finite and drop_half_copies(target):  # rounding may be the only cause
                target.ledger.non_finite = False
            elif _is_confirmed(problem) or not drop_fast_copy(target):
                return problem.points
            target.ledger.notes, target.ledger.warnings = remarks


def _first_try(target: Target, task: Task, schedule: Schedule) -> Problem | None:
    """A few images may all fall to the opening, which then costs less than probing the model would."""
    problem = Problem(target, plain_view(target), task, schedule)
    problem.allow_for_batch_effects(measured=False)
    search = Search(Arms(problem, problem.real), [])
    search.open(Source(problem.real, problem.goal))
    if len(problem.left()):
        return None
    target.note("settling", f"Every image fell within {search.passes:,} passes.")
    return problem


def _search(target: Target, task: Task, schedule: Schedule) -> Problem:
    problem = Problem(target, plain_view(fast_copy(target, task.x, safe_backward=False)), task, schedule)
    trial = problem.left()[: min(schedule.trial_images, target.rows(2))]
    if not len(trial):
        return problem
    problem.allow_for_batch_effects()
    goal, sample = problem.goal, (task.x[trial], task.y[trial], task.threat)
    views = useful_views(target, problem.real, goal, *sample)[: schedule.views]
    sources = [source_of(view, target, goal, *sample, softens=schedule.softens) for view in views]
    is_blind = not views or has_partial_gradient(target, views, problem.real, *sample)
    search = Search(Arms(problem, problem.real if is_blind else sources[0].view), sources)
    if is_blind:
        search.add_estimates()
    remark_on(search, has_settled=search.run())
    return problem


@torch.no_grad()
def _is_confirmed(problem: Problem) -> bool:
    """Whether points that fooled the fast copy fool the model itself."""
    target = problem.target
    images = problem.is_broken.nonzero().flatten()[: min(problem.schedule.trial_images, target.batch_size)]
    if not len(images) or target.memo.get("fast_copy") is target.model:
        return True
    margins = problem.goal.margin(plain_view(target).forward(problem.points[images], 1), problem.y[images])
    return bool((margins <= 0).sum() <= max(1, len(images) // 10))
