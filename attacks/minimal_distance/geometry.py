"""Moves in each norm, with a radius for each image. A move stays within the `room` that [0, 1] leaves each value."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from rvbench.core.norms import NORMS
from rvbench.core.threat import per_image

TINY = 1e-20


def dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((1, 2, 3))


def unit(gradient: Tensor) -> Tensor:
    return gradient / per_image(NORMS["l2"].length(gradient).clamp_min(TINY))


class Geometry(ABC):
    """One object serves one run on one batch."""

    def __init__(self, x: Tensor, newton_steps: int = 3) -> None:
        self.low, self.high, self.newton_steps = -x, 1 - x, newton_steps

    def farthest(self, gradient: Tensor) -> Tensor:
        """The move that takes every value as far along the gradient as it can go."""
        return gradient.sign().clamp_(self.low, self.high)

    @abstractmethod
    def linear_solution(self, gradient: Tensor, gain: Tensor) -> Tensor:
        """The shortest move that gains so much on a linear model, or nearly the shortest."""

    @abstractmethod
    def step(self, delta: Tensor, gradient: Tensor, radius: Tensor, rate: float) -> Tensor:
        """The next move, of about this radius. A rate of 1 all but replaces `delta`."""

    def shrunk(self, delta: Tensor, share: Tensor) -> Tensor:
        """A move like `delta` with this share of its length."""
        return delta * per_image(share)

    def _along(self, direction: Tensor, gradient: Tensor, gain: Tensor) -> Tensor:
        """Newton's method for the multiple of `direction` that gains enough once it is clipped."""
        slopes, scale = direction * gradient, torch.zeros_like(gain)
        delta, end = torch.zeros_like(direction), self.farthest(gradient)
        for _ in range(self.newton_steps):
            scale = scale + (gain - dot(delta, gradient)) / dot(slopes, delta != end).clamp_min(TINY)
            delta = (direction * per_image(scale)).clamp_(self.low, self.high)
        return delta


class Linf(Geometry):
    def linear_solution(self, gradient: Tensor, gain: Tensor) -> Tensor:
        return self._along(gradient.sign(), gradient, gain)

    def step(self, delta: Tensor, gradient: Tensor, radius: Tensor, rate: float) -> Tensor:
        radius = per_image(radius)
        scale = radius / per_image(NORMS["linf"].length(delta)).clamp_min(TINY)
        moved = (delta * scale).addcmul_(gradient.sign(), rate * radius)
        return moved.clamp_(-radius, radius).clamp_(self.low, self.high)


class L2(Geometry):
    def linear_solution(self, gradient: Tensor, gain: Tensor) -> Tensor:
        return self._along(gradient, gradient, gain)

    def step(self, delta: Tensor, gradient: Tensor, radius: Tensor, rate: float) -> Tensor:
        moved = delta.addcmul(unit(gradient), per_image(2 * rate * radius)).clamp_(self.low, self.high)
        return unit(moved).mul_(per_image(radius)).clamp_(self.low, self.high)


class L1(Geometry):
    def linear_solution(self, gradient: Tensor, gain: Tensor) -> Tensor:
        """The steepest values use up their room, one after another."""
        end = self.farthest(gradient)
        gains = (end * gradient).flatten(1)
        return end * _greedy_shares(gradient.abs().flatten(1) * (gains > 0), gains, gain).view(end.shape)

    def step(self, delta: Tensor, gradient: Tensor, radius: Tensor, rate: float) -> Tensor:
        length = NORMS["l2"].length(delta)
        moved = delta.addcmul(unit(gradient), per_image(5 * rate * length))
        wanted, room, radius = moved.abs(), self.farthest(moved).abs_(), per_image(radius)
        # Bisect for the amount by which every value must fall, and make up the rest by scaling.
        amount = wanted.amax((1, 2, 3), keepdim=True) / 2
        change, sizes = amount, torch.empty_like(wanted)
        for _ in range(10):
            total = torch.sub(wanted, amount, out=sizes).relu_().clamp_(max=room).sum((1, 2, 3), keepdim=True)
            change = change / 2
            amount = amount + change.where(total > radius, -change)
        return sizes.mul_(radius / total.clamp_min(TINY)).clamp_(max=room).copysign_(moved)


class L0(Geometry):
    """Every pixel has a colour that it would take, and a running mean of what that would gain. The best are changed."""

    def __init__(self, x: Tensor) -> None:
        super().__init__(x)
        self.moves: Tensor | None = None
        self.gains = torch.zeros_like(x[:, 0]).flatten(1)

    def linear_solution(self, gradient: Tensor, gain: Tensor) -> Tensor:
        end = self.farthest(gradient)
        gains = (end * gradient).sum(1).flatten(1)
        return end * (_greedy_shares(gains, gains, gain) > 0).view_as(end[:, :1])

    def step(self, delta: Tensor, gradient: Tensor, radius: Tensor, rate: float) -> Tensor:
        changed = (delta != 0).any(1, keepdim=True)
        first = self.moves is None
        moves = delta.where(changed, self.farthest(gradient)) if self.moves is None else self.moves
        self.moves = moves.add_(gradient.sign(), alpha=rate).clamp_(self.low, self.high)
        gains = (self.moves * gradient).sum(1).flatten(1)
        gains = gains / gains.abs().amax(1, keepdim=True).clamp_min(TINY)
        # A run at a low rate refines its start, so the pixels of the start begin with a lead.
        self.gains = gains + (1 - rate) * changed.flatten(1) if first else self.gains.lerp(gains, rate / 2)
        return _best_pixels(self.moves, self.gains, radius.round().clamp(min=1))

    def shrunk(self, delta: Tensor, share: Tensor) -> Tensor:
        return _best_pixels(delta, delta.abs().sum(1).flatten(1), (share * NORMS["l0"].length(delta)).ceil())


def _greedy_shares(priorities: Tensor, gains: Tensor, needed: Tensor) -> Tensor:
    """How much of each entry's gain is used, from 0 to 1, if they are taken by priority until they sum to `needed`."""
    # Sorting costs more than a small model's pass, and the first few are nearly always enough.
    order = priorities.topk(min(max(64, gains.shape[1] // 16), gains.shape[1])).indices
    ranked = gains.gather(1, order)
    shares = ((needed[:, None] - ranked.cumsum(1) + ranked) / ranked.clamp_min(TINY)).clamp_(0, 1)
    return torch.zeros_like(gains).scatter_(1, order, shares)


def _best_pixels(moves: Tensor, scores: Tensor, counts: Tensor) -> Tensor:
    order = scores.topk(min(int(counts.max()), scores.shape[1])).indices
    kept = torch.arange(order.shape[1], device=order.device) < counts[:, None]
    return moves * torch.zeros_like(scores).scatter_(1, order, kept.to(scores)).view_as(moves[:, :1])


GEOMETRIES: dict[str, type[Geometry]] = {"linf": Linf, "l2": L2, "l1": L1, "l0": L0}
