"""The best point found so far for each image, across runs."""

import math

import torch
from torch import Tensor

from rvbench.core.target import Target

# The judge computes the margin again in another batch, where rounding differs.
SAFE_MARGIN = 1e-4


class Standings:
    """On a randomised model no image is ever done, because a higher margin still lowers its mean accuracy."""

    def __init__(self, target: Target, x: Tensor) -> None:
        self.points, self.margins = x.clone(), x.new_full((len(x),), -torch.inf)
        self.stop_above = math.inf if target.randomized else SAFE_MARGIN

    @property
    def done(self) -> Tensor:
        return self.margins > self.stop_above

    @property
    def fooled(self) -> Tensor:
        return self.margins > SAFE_MARGIN

    def standing(self) -> Tensor:
        """The rows that are still worth attacking."""
        return (~self.done).nonzero().flatten()

    def offer(self, rows: Tensor, points: Tensor, margins: Tensor) -> None:
        better = (margins > self.margins[rows]).nonzero().flatten()
        self.points[rows[better]] = points.detach()[better]
        self.margins[rows[better]] = margins[better].to(self.margins)
