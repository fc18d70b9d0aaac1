"""Steps up a gradient in any norm. A radius is a number, or has one value for each image."""

import torch
from torch import Tensor

from rvbench.core.norms import NORMS
from rvbench.core.norms.base import Radius
from rvbench.core.norms.sparse import room_towards

_L1_STEP = 12  # the L2 length of a step of size 1, in square roots of the radius; most of it is projected away


class Stepper:
    """Takes the steps of one run on one batch. Each row may have its own size, radius and smoothing.

    A step follows the gradient and is projected. In L0 that would rarely displace a changed pixel, so each point is
    the best corner for a running mean of the gradients, in which the size is the newest one's weight.
    """

    def __init__(
        self, norm: str, x: Tensor, eps: Radius, smoothing: Tensor | None = None, is_wide: Tensor | None = None
    ) -> None:
        self.name, self.norm, self.x, self.smoothing, self.is_wide = norm, NORMS[norm], x, smoothing, is_wide
        self.length = _L1_STEP * eps**0.5 if norm == "l1" else eps
        self.past: Tensor | None = None
        self.resize(eps)

    def resize(self, eps: Radius) -> None:
        self.eps, self.project = eps, self.norm.projection(self.x, eps, True)

    def step(self, points: Tensor, gradient: Tensor, size: Tensor) -> Tensor:
        """`size` has the shape (B, 1, 1, 1), or is a single number."""
        if self.name == "l0":
            newest = self.norm.direction(gradient)
            self.past = newest if self.past is None else self.past.lerp(newest, size.clamp(max=1))
            return self.norm.corner(self.x, self.past, self.eps)
        if self.smoothing is not None:
            gradient = gradient / gradient.abs().mean((1, 2, 3), keepdim=True).clamp_min(1e-37)
            gradient = self.past = gradient if self.past is None else gradient.addcmul_(self.smoothing, self.past)
        if not self.norm.is_box:
            gradient = _movable(points, gradient)
        if self.name == "l1" and self.is_wide is not None:
            # Networks that threshold their input are flat where a change would pay, so wide runs favour small slopes.
            gradient = torch.where(self.is_wide, gradient.sign() * gradient.abs().sqrt(), gradient)
            size = torch.where(self.is_wide, size / 2, size)
        return self.project(points.addcmul(self.norm.direction(gradient), size * self.length))


def linear_optimum(norm: str, x: Tensor, gradient: Tensor, eps: Radius) -> Tensor:
    """The point of the ball and [0, 1] that gains most along `gradient`, or in L2 very nearly so."""
    if norm != "l2":
        return NORMS[norm].corner(x, gradient, eps)
    return NORMS[norm].projection(x, eps, True)(x + 2 * eps * NORMS[norm].direction(_movable(x, gradient)))


def _movable(points: Tensor, gradient: Tensor) -> Tensor:
    """No part of a step is spent on values that are already at the end of [0, 1] to which it points."""
    return gradient * room_towards(points, gradient).sign_()
