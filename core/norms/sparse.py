"""What L1 and L0 share: the strongest points change few pixels, each as far as [0, 1] allows."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from rvbench.core.norms.base import Norm, Radius
from rvbench.core.norms.l2 import L2

if TYPE_CHECKING:
    from torch import Tensor


class SparseNorm(Norm):
    is_sparse = True

    def widest_eps(self, size: int) -> float:
        """In L0 this is more than a colour image needs."""
        return float(size)

    def pixel_change(self, eps: float, size: int) -> float:
        return eps / size

    def direction(self, gradient: Tensor) -> Tensor:
        """The steepest step would move a single pixel, so this is the L2 step, and the projection picks the pixels."""
        return L2().direction(gradient)

    @abstractmethod
    def corner(self, x: Tensor, towards: Tensor, eps: Radius) -> Tensor:
        """The point of the ball and [0, 1] that gains most along `towards`."""

    def window_proposal(self, x: Tensor, points: Tensor, window: tuple[slice, ...], eps: Radius) -> Tensor:
        """Random pixels of the window go to 0 or 1, in place of random earlier changes (after Croce et al., 2022)."""
        inside = points[window]
        lots = inside[:, :1].clone().uniform_()
        count = min(
            max(
                1, round(float(eps if isinstance(eps, float | int) else eps.mean()) * inside[0].numel() / x[0].numel())
            ),
            lots[0].numel(),
        )
        chosen = lots >= lots.flatten(1).topk(count).values[:, -1, None, None, None]
        # A value is likelier to go to the end that it is further from.
        signs = (inside.clone().uniform_() - inside).sign()
        towards = (points - x).sign() * x.clone().uniform_(0.01, 1)
        towards[window] = (1e3 * signs * inside.clone().uniform_(1, 2)).where(chosen, towards[window])
        return self.corner(x, towards, eps)

    def probe_moves(self, points: Tensor, eps: float) -> Tensor:
        return (points < 0.5).to(points) - points


def room_towards(x: Tensor, towards: Tensor) -> Tensor:
    """How far each value can move within [0, 1] in the direction of its sign in `towards`."""
    return ((towards > 0).to(x) - x).mul_(towards.sign())
