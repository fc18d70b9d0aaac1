from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from rvbench.core.errors import UserError
from rvbench.core.norms.base import Radius
from rvbench.core.norms.sparse import SparseNorm, room_towards

if TYPE_CHECKING:
    from torch import Tensor


class L0(SparseNorm):
    """The number of changed pixels. A pixel counts once, whether one or all of its channels change, however little."""

    label, default_eps = "L0", 10.0

    def check_eps(self, eps: float) -> None:
        if eps % 1:
            raise UserError(f"An L0 radius is a number of pixels, so it cannot be {eps:.12g}. Write it like --eps 10.")

    def slack(self, eps: float, size: int) -> float:
        return 0.0

    def length(self, delta: Tensor) -> Tensor:
        return (delta != 0).any(1).sum((1, 2)).float()

    def projection(self, x: Tensor, eps: Radius, exact: bool) -> Callable[[Tensor], Tensor]:
        """It is always exact: it keeps the pixels whose clipped change brings the image nearest to the point."""

        def project(points: Tensor) -> Tensor:
            clipped = points.clamp(0, 1)
            moves = clipped - x
            return clipped.where(_highest_pixels(moves * (2 * (points - x) - moves), eps), x)

        return project

    def random_point(self, x: Tensor, eps: Radius) -> Tensor:
        """Random pixels get random colours."""
        return x.detach().clone().uniform_().where(_highest_pixels(x.detach()[:, :1].clone().uniform_(), eps), x)

    def corner(self, x: Tensor, towards: Tensor, eps: Radius) -> Tensor:
        chosen = _highest_pixels(towards.abs() * room_towards(x, towards), eps)
        return (towards > 0).to(x).where(chosen & (towards != 0), x)


def _highest_pixels(gains: Tensor, count: Radius) -> Tensor:
    """A mask (B, 1, H, W) of the `count` pixels whose gains, summed over the channels, are highest."""
    pixels = gains.sum(1).flatten(1)
    chosen = pixels.new_zeros(pixels.shape)
    if isinstance(count, float | int):
        chosen.scatter_(1, pixels.topk(min(int(count), pixels.shape[1]), sorted=False).indices, 1.0)
    else:  # reading the largest count would wait for a GPU, which sorts quickly
        order = pixels.topk(min(int(count.max()), pixels.shape[1]) if count.is_cpu else pixels.shape[1]).indices
        ranks = order.new_ones(order.shape[1]).cumsum(0)
        chosen.scatter_(1, order, (ranks <= count.flatten(1)).to(chosen))
    return chosen.bool().view(len(gains), 1, *gains.shape[2:])
