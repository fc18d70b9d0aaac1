from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from rvbench.core.norms.base import Radius
from rvbench.core.norms.sparse import SparseNorm, room_towards

if TYPE_CHECKING:
    from torch import Tensor

_BISECTIONS = 20


class L1(SparseNorm):
    """The sum of the changes of all channels of all pixels."""

    label, default_eps = "L1", 12.0

    def slack(self, eps: float, size: int) -> float:
        return 1e-5 * eps + 6e-8 * size

    def length(self, delta: Tensor) -> Tensor:
        return delta.abs().sum((1, 2, 3))

    def projection(self, x: Tensor, eps: Radius, exact: bool) -> Callable[[Tensor], Tensor]:
        """It is always exact, because clipping afterwards would waste much of the radius (Croce and Hein, 2021)."""

        def project(points: Tensor) -> Tensor:
            delta = points - x
            moves = _shrunk(delta.abs().flatten(1), room_towards(x, delta).flatten(1), _by_row(eps))
            return x.addcmul(delta.sign(), moves.view(x.shape)).clamp_(0, 1)

        return project

    def random_point(self, x: Tensor, eps: Radius) -> Tensor:
        return self.projection(x, eps, True)(x.detach().clone().normal_().add_(x))

    def corner(self, x: Tensor, towards: Tensor, eps: Radius) -> Tensor:
        """The values with the steepest slopes use up all their room, one after another, until the radius is spent."""
        room = room_towards(x, towards).flatten(1)
        slopes = towards.abs().flatten(1) * (room > 0)
        # Sorting costs more than a small model's pass, and the steepest few nearly always have room enough.
        eps, few = _by_row(eps), 8 * int(eps if isinstance(eps, float | int) else eps.max()) + 24
        order = slopes.topk(min(few, slopes.shape[1])).indices
        if ((room.gather(1, order).sum(1, keepdim=True) < eps) & (slopes.gather(1, order[:, -1:]) > 0)).any():
            order = slopes.argsort(dim=1, descending=True)
        ranked = room.gather(1, order).double()
        moves = (eps - ranked.cumsum(1) + ranked).clamp_(min=0).minimum(ranked).to(x)
        return x.addcmul(towards.sign(), room.zero_().scatter_(1, order, moves).view(x.shape)).clamp_(0, 1)


def _by_row(eps: Radius) -> Radius:
    return eps if isinstance(eps, float | int) else eps.flatten(1)


def _shrunk(wanted: Tensor, room: Tensor, eps: Radius) -> Tensor:
    """Lower each row's moves by the least common amount after which, cut to their room, they sum to at most `eps`."""

    def moves(amount: Tensor) -> Tensor:
        return (wanted - amount).clamp_(min=0).clamp_(max=room)

    high = wanted.amax(1, keepdim=True)
    low = high.new_zeros(high.shape)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        fits = moves(middle).sum(1, keepdim=True) <= eps
        low, high = low.where(fits, middle), middle.where(fits, high)
    # The moves are piecewise linear in the amount, so interpolating the last interval spends the radius exactly.
    less, more = moves(high), moves(low)
    least, most = less.sum(1, keepdim=True), more.sum(1, keepdim=True)
    return less.lerp(more, ((eps - least) / (most - least)).where(most > eps, 1.0))
