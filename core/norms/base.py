"""What every norm provides. Images and points have the shape (B, C, H, W), and `size` is C x H x W."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

Radius: TypeAlias = "float | Tensor"  # one number, or one for each image with the shape (B, 1, 1, 1)
ROUNDING = 1e-6  # float32 spacing near 1 is 6e-8, and projecting takes a few operations


class Norm(ABC):
    label: str  # as papers, pyautoattack and torchattacks spell it
    default_eps: float
    is_box = False  # true: the radius bounds each pixel on its own; false: the pixels share it
    is_sparse = False  # true: the strongest points change few pixels, so a search must choose which

    def check_eps(self, eps: float) -> None:  # noqa: B027
        """Raise a `UserError` for a radius that makes no sense in this norm."""

    @abstractmethod
    def widest_eps(self, size: int) -> float:
        """A radius within which any image can be turned into any other."""

    @abstractmethod
    def pixel_change(self, eps: float, size: int) -> float:
        """How far each pixel moves when the radius is spread evenly over the image."""

    @abstractmethod
    def slack(self, eps: float, size: int) -> float:
        """How far rounding can carry a projected point beyond the radius."""

    @abstractmethod
    def length(self, delta: Tensor) -> Tensor:
        """The norm of each image's perturbation, with the shape (B,)."""

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """The step of length 1 that gains most along `gradient`."""

    @abstractmethod
    def projection(self, x: Tensor, eps: Radius, exact: bool) -> Callable[[Tensor], Tensor]:
        """A function that moves points to within `eps` of `x` and into [0, 1]. `Ball` explains `exact`."""

    @abstractmethod
    def random_point(self, x: Tensor, eps: Radius) -> Tensor:
        """A random start for an attack."""

    def corner(self, x: Tensor, towards: Tensor, eps: Radius) -> Tensor:
        """The point that spends the whole radius in the direction `towards`, clipped to [0, 1]."""
        return (x + eps * self.direction(towards)).clamp_(0, 1)

    @abstractmethod
    def window_proposal(self, x: Tensor, points: Tensor, window: tuple[slice, ...], eps: Radius) -> Tensor:
        """The next points for a random search to try: `points` with a random change in `window`."""

    def probe_moves(self, points: Tensor, eps: float) -> Tensor:
        """How far to move each pixel for a finite difference. The move is wide enough to survive 8-bit rounding."""
        return (1.0 - 2.0 * (points >= 0.5)) * min(0.5, max(2 * self.pixel_change(eps, points[0].numel()), 4 / 255))
