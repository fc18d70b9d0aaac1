"""Whether points fool a model, and which way they should move, for searches that follow its decision boundary."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rvbench.attacks.gradients.goals import ANY_CLASS, Goal
from rvbench.attacks.gradients.sources import Source, useful_views
from rvbench.attacks.gradients.views import View, plain_view
from rvbench.core.target import Target
from rvbench.core.threat import Threat

_TRIAL_IMAGES = 24


class Slope(NamedTuple):
    fooled: Tensor
    score: Tensor  # above 0 where the point seems to fool the model
    gradient: Tensor


@dataclass
class Boundary:
    """A point fools the model if it is misclassified and accepted by more than rounding could undo."""

    real: View
    goal: Goal
    room: float
    source: Source | None  # the best view, unless none has a gradient

    @classmethod
    def of(cls, target: Target, x: Tensor, y: Tensor, threat: Threat) -> "Boundary":
        """`x` and `y` are a batch of clean images. Views are tried within `threat`."""
        real, trial = plain_view(target), slice(_TRIAL_IMAGES)
        with torch.no_grad():
            goal = Goal.of(target, target(x), y)
        views = useful_views(target, real, goal, x[trial], y[trial], threat)
        return cls(real, goal, goal.room(target), Source(views[0], goal) if views else None)

    @torch.no_grad()
    def fools(self, points: Tensor, y: Tensor) -> Tensor:
        return self.goal.margin(self.real.forward(points, 1), y)[0] > self.room

    def slope(self, points: Tensor, y: Tensor, rival: Tensor | None) -> Slope:
        """The score is the lead of the rival, or else of the best wrong class."""
        assert self.source
        wanted = torch.full_like(y, ANY_CLASS) if rival is None else rival
        gradient, lead, margin = self.source.slope(points, y, wanted, points.new_zeros(len(y)), 1)
        fooled = self.fools(points, y) if self.source.view.error else margin > self.room
        return Slope(fooled, lead.to(points) - self.room, gradient.contiguous())
