"""The geometry of an attack: which points count as close to an image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rvbench.core.radius import format_eps

# Float32 spacing near 1 is 6e-8, and projecting takes a few operations.
_ROUNDING = 1e-6
_TINY = 1e-30


def per_image(values: Tensor) -> Tensor:
    """Shape (B,) as (B, 1, 1, 1), to scale or select whole images."""
    return values.view(-1, 1, 1, 1)


def l2_length(v: Tensor) -> Tensor:
    return torch.linalg.vector_norm(v, dim=(1, 2, 3), keepdim=True)


@dataclass(frozen=True)
class Threat:
    """Points within `eps` of an image in `norm` ("linf" or "l2") whose pixels stay in [0, 1]."""

    norm: str
    eps: float

    def __str__(self) -> str:
        return f"{self.norm} {format_eps(self.eps)}"

    def direction(self, gradient: Tensor) -> Tensor:
        """The unit step that gains most along `gradient`."""
        if self.norm == "linf":
            return gradient.sign()
        # Scaled first, because squares of a saturated model's gradient underflow.
        scaled = gradient / gradient.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-37)
        return scaled / l2_length(scaled).clamp_min(_TINY)

    def around(self, x: Tensor, *, exact: bool = False) -> "Ball":
        return Ball(self, x, exact)

    def project(self, points: Tensor, around: Tensor) -> Tensor:
        return self.around(around).project(points)

    def random_point(self, x: Tensor) -> Tensor:
        """Linf: uniform in the cube. L2: a uniform direction at a uniform distance."""
        if self.norm == "linf":
            return torch.empty_like(x).uniform_(-self.eps, self.eps).add_(x).clamp_(0, 1)
        distance = self.eps * per_image(torch.rand(len(x), device=x.device))
        return (x + distance * self.direction(torch.randn_like(x))).clamp_(0, 1)

    def distance(self, points: Tensor, x: Tensor) -> Tensor:
        delta = points - x
        return delta.abs().amax((1, 2, 3)) if self.norm == "linf" else l2_length(delta).flatten()

    def contains(self, points: Tensor, x: Tensor) -> Tensor:
        """Per image, allowing for rounding. A point with a NaN is outside."""
        slack = _ROUNDING if self.norm == "linf" else 1e-4 * self.eps + 1e-7 * x[0].numel() ** 0.5
        in_box = ((points >= -_ROUNDING) & (points <= 1 + _ROUNDING)).flatten(1).all(1)
        return in_box & (self.distance(points, x) <= self.eps + slack)


class Ball:
    """A threat around one batch, with its bounds computed once.

    In L2 the usual projection shrinks and then clips, which wastes the budget spent on clipped pixels. `exact`
    projects onto the intersection of ball and box instead.
    """

    def __init__(self, threat: Threat, x: Tensor, exact: bool) -> None:
        self.threat, self.x, self.exact = threat, x, exact
        if threat.norm == "linf":
            self.low, self.high = (x - threat.eps).clamp_(min=0), (x + threat.eps).clamp_(max=1)

    def __getitem__(self, rows: Tensor) -> "Ball":
        return Ball(self.threat, self.x[rows], self.exact)

    def project(self, points: Tensor) -> Tensor:
        if self.threat.norm == "linf":
            return torch.clamp(points, self.low, self.high)
        eps, delta = self.threat.eps, points - self.x
        scale = (eps / l2_length(delta).clamp_min(_TINY)).clamp_(max=1)
        if self.exact:
            # Each round hands the budget freed by clipped pixels to the others, and stays feasible.
            room = torch.where(delta > 0, 1 - self.x, self.x).square_()
            squares = delta.square()
            for _ in range(3):
                clipped = squares * scale.square() > room
                spent = (room * clipped).sum((1, 2, 3), keepdim=True)
                free = (squares * ~clipped).sum((1, 2, 3), keepdim=True)
                scale = torch.maximum(scale, ((eps**2 - spent).clamp_(min=0) / (free + _TINY)).sqrt_().clamp_(max=1))
        return torch.addcmul(self.x, delta, scale).clamp_(0, 1)
