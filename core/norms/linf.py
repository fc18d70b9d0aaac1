from __future__ import annotations

import random
from collections.abc import Callable
from typing import TYPE_CHECKING

from rvbench.core.errors import UserError
from rvbench.core.norms.base import ROUNDING, Norm, Radius

if TYPE_CHECKING:
    from torch import Tensor


class Linf(Norm):
    """The largest change of any pixel."""

    label, default_eps, is_box = "Linf", 8 / 255, True

    def check_eps(self, eps: float) -> None:
        if eps >= 1:
            raise UserError(
                f"An Linf radius of {eps:g} lets every pixel in [0, 1] take any value: did you mean {eps:g}/255?"
            )

    def widest_eps(self, size: int) -> float:
        return 0.999  # 1 itself is refused

    def pixel_change(self, eps: float, size: int) -> float:
        return eps

    def slack(self, eps: float, size: int) -> float:
        return ROUNDING

    def length(self, delta: Tensor) -> Tensor:
        return delta.abs().amax((1, 2, 3))

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def projection(self, x: Tensor, eps: Radius, exact: bool) -> Callable[[Tensor], Tensor]:
        low, high = _bounds(x, eps)
        return lambda points: points.clamp(low, high)

    def random_point(self, x: Tensor, eps: Radius) -> Tensor:
        noise = x.detach().clone()
        noise = noise.uniform_(-eps, eps) if isinstance(eps, float | int) else noise.uniform_(-1, 1).mul_(eps)
        return noise.add_(x).clamp_(0, 1)

    def window_proposal(self, x: Tensor, points: Tensor, window: tuple[slice, ...], eps: Radius) -> Tensor:
        """Each channel of the window goes to one of its bounds, most likely the one that it is further from."""
        (low, high), channels = _bounds(x[window], eps), x.shape[1]
        share_high = (points[window] - low).mean((2, 3), keepdim=True) / (high - low).mean((2, 3), keepdim=True)
        raised = share_high.clone().uniform_() >= share_high.nan_to_num()
        if channels > 1:  # one channel is sure to move; the others are drawn freely
            sure, free = random.randrange(channels), share_high.uniform_() < 0.5
            free[:, sure] = raised[:, sure]
            raised = free
        proposal = points.clone()
        proposal[window] = high.where(raised, low)
        return proposal


def _bounds(x: Tensor, eps: Radius) -> tuple[Tensor, Tensor]:
    return (x - eps).clamp_(min=0), (x + eps).clamp_(max=1)
