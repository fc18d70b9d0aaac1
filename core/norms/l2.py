from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from rvbench.core.norms.base import Norm, Radius

if TYPE_CHECKING:
    from torch import Tensor

_TINY = 1e-30


class L2(Norm):
    """The Euclidean length of the change."""

    label, default_eps = "L2", 0.5

    def widest_eps(self, size: int) -> float:
        return size**0.5

    def pixel_change(self, eps: float, size: int) -> float:
        return eps / size**0.5

    def slack(self, eps: float, size: int) -> float:
        return 1e-4 * eps + 1e-7 * size**0.5

    def length(self, delta: Tensor) -> Tensor:
        return delta.norm(2, (1, 2, 3))

    def direction(self, gradient: Tensor) -> Tensor:
        # Scaled first, because squares of a saturated model's gradient underflow.
        scaled = gradient / gradient.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-37)
        return scaled / self.length(scaled).view(-1, 1, 1, 1).clamp_min(_TINY)

    def projection(self, x: Tensor, eps: Radius, exact: bool) -> Callable[[Tensor], Tensor]:
        def project(points: Tensor) -> Tensor:
            delta = points - x
            scale = (eps / self.length(delta).view(-1, 1, 1, 1).clamp_min(_TINY)).clamp_(max=1)
            if exact:
                # Each round hands the budget freed by clipped pixels to the others, and stays feasible.
                room, squares = (1 - x).where(delta > 0, x).square_(), delta.square()
                for _ in range(3):
                    clipped = squares * scale.square() > room
                    spent = (room * clipped).sum((1, 2, 3), keepdim=True)
                    free = (squares * ~clipped).sum((1, 2, 3), keepdim=True)
                    scale = scale.maximum(((eps**2 - spent).clamp_(min=0) / (free + _TINY)).sqrt_().clamp_(max=1))
            return x.addcmul(delta, scale).clamp_(0, 1)

        return project

    def random_point(self, x: Tensor, eps: Radius) -> Tensor:
        """The direction is uniform, and so is the distance."""
        distance = eps * x.new_empty(len(x), 1, 1, 1).float().uniform_()
        return (x + distance * self.direction(x.detach().clone().normal_())).clamp_(0, 1)

    def window_proposal(self, x: Tensor, points: Tensor, window: tuple[slice, ...], eps: Radius) -> Tensor:
        """Each channel of the window is shifted at random, and the whole perturbation is scaled back to the radius."""
        delta = points - x
        delta[window] += 2 * (eps / x[0].numel() ** 0.5) * delta[:, :, :1, :1].clone().normal_()
        return self.corner(x, delta, eps)
