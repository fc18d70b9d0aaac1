"""The nearest points so far, and the two ways of bringing them nearer."""

import math

import torch
from torch import Tensor

from rvbench.attacks.gradients.boundary import Boundary
from rvbench.attacks.minimal_distance.geometry import GEOMETRIES, TINY, dot, unit
from rvbench.core.norms import NORMS
from rvbench.core.threat import per_image

LAST_RATE, MOMENTUM = 0.02, 0.3


class Nearest:
    """Each image's nearest point that fools the model. Until there is one, it is the image, at an infinite distance."""

    def __init__(self, x: Tensor, y: Tensor, norm: str) -> None:
        self.x, self.y, self.norm = x, y, norm
        self.points, self.distances = x.clone(), x.new_full((len(x),), torch.inf)

    def __getitem__(self, rows: Tensor) -> "Nearest":
        part = Nearest(self.x[rows], self.y[rows], self.norm)
        part.points, part.distances = self.points[rows], self.distances[rows]
        return part

    def __setitem__(self, rows: Tensor, part: "Nearest") -> None:
        self.points[rows], self.distances = part.points, self.distances.index_put((rows,), part.distances)

    @property
    def found(self) -> Tensor:
        return self.distances.isfinite()

    def offer(self, points: Tensor, fooled: Tensor) -> Tensor:
        """Keep the points that are nearer than their image's best, and return the distances of all."""
        distances = NORMS[self.norm].length(points - self.x).to(self.distances)
        better = fooled & (distances < self.distances)
        self.points, self.distances = (
            points.where(per_image(better), self.points),
            distances.where(better, self.distances),
        )
        return distances


def descend(
    boundary: Boundary, nearest: Nearest, delta: Tensor, rival: Tensor | None, steps: int, first_rate: float
) -> Tensor:
    """Raise the margin on a sphere whose radius follows the boundary, and return the last move.

    The radius shrinks while the point fools the model and grows while it does not, as in DDN (Rony et al., 2019), but
    by as much as the slope along the move says is needed. It and the steps settle on a cosine.
    """
    x, geometry = nearest.x, GEOMETRIES[nearest.norm](nearest.x)
    momentum, ever_fooled = torch.zeros_like(x), torch.zeros_like(nearest.found)
    for step in range(steps):
        cosine = (1 + math.cos(math.pi * step / steps)) / 2
        rate = LAST_RATE + (first_rate - LAST_RATE) * cosine
        points = (x + delta).clamp_(0, 1)
        fooled, score, gradient = boundary.slope(points, nearest.y, rival)
        length = nearest.offer(points, fooled)
        ever_fooled |= fooled
        most = 0.005 + 0.7 * rate  # the largest share by which the radius changes
        # Where a surrogate and the model disagree, the score says nothing about the distance to the boundary.
        needed = (score.abs() / dot(gradient, delta).clamp_min(TINY)).where(fooled == (score > 0), most)
        change = needed.clamp(0.15 * most, most)
        change = change.where(fooled, (0.6 * change).where(ever_fooled, (1.5 * needed).clamp(most, 0.8)))
        if nearest.norm == "l0":
            change = change.maximum(1 / length.clamp(min=1))
        radius = length * (1 + change.where(~fooled, -change))
        momentum = unit(gradient).add_(momentum, alpha=MOMENTUM)
        delta = geometry.step(delta, momentum, radius, rate)
    return delta


def bisect(boundary: Boundary, nearest: Nearest, lowest_share: float, rounds: int) -> None:
    """Pull each point towards its image for as long as it still fools the model."""
    x, geometry = nearest.x, GEOMETRIES[nearest.norm](nearest.x)
    delta, high = nearest.points - x, torch.ones_like(nearest.distances)
    low = lowest_share * high
    for _ in range(rounds):
        middle = (low + high) / 2
        points = (x + geometry.shrunk(delta, middle)).clamp_(0, 1)
        fooled = boundary.fools(points, nearest.y)
        nearest.offer(points, fooled)
        low, high = low.where(fooled, middle), middle.where(fooled, high)
