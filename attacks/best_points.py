"""The best point found so far for each image, across runs."""

import math

import torch
from torch import Tensor

from rvbench.core.target import Target

# The judge computes the margin again in another batch, where rounding differs.
SAFE_MARGIN = 1e-4


class BestPoints:
    """Each image's point with the highest margin. An image is done once its margin is above `stop_above`.

    On a randomised model no image is ever done, because a higher margin still lowers its mean accuracy.
    """

    def __init__(self, target: Target, x: Tensor) -> None:
        self.points, self.margins = x.clone(), x.new_full((len(x),), -torch.inf)
        self.stop_above = math.inf if target.randomized else SAFE_MARGIN + target.rounding

    @property
    def is_active(self) -> Tensor:
        return ~(self.margins > self.stop_above)

    @property
    def fooled(self) -> Tensor:
        return self.margins > SAFE_MARGIN

    def active(self) -> Tensor:
        """The indices of the images that are still worth attacking."""
        return self.is_active.nonzero().flatten()

    def offer(self, images: Tensor, points: Tensor, margins: Tensor) -> None:
        """Keep the points that beat their image's best. An image may appear several times."""
        better = (margins > self.margins[images]).nonzero().flatten()
        images, margins = images[better], margins.detach()[better].to(self.margins)
        self.margins.scatter_reduce_(0, images, margins, "amax")
        # Of several points with the same margin the last one wins, on any device.
        offered = torch.where(margins == self.margins[images], better, -1)
        winner = images.new_full(self.margins.shape, -1).scatter_reduce_(0, images, offered, "amax")
        self.points[winner >= 0] = points.detach()[winner[winner >= 0]]
