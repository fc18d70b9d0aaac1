"""The geometry of an attack: which points count as close to an image."""

from dataclasses import dataclass

from torch import Tensor

from rvbench.core.norms import NORMS
from rvbench.core.norms.base import ROUNDING
from rvbench.core.radius import format_eps, parse_norm


def per_image(values: Tensor) -> Tensor:
    """Shape (B,) as (B, 1, 1, 1), to scale or select whole images."""
    return values.view(-1, 1, 1, 1)


@dataclass(frozen=True)
class Threat:
    """The points within `eps` of an image in `norm`, "linf", "l2", "l1" or "l0", whose pixels stay in [0, 1]."""

    norm: str
    eps: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "norm", parse_norm(self.norm))

    def __str__(self) -> str:
        return f"{self.norm} {format_eps(self.eps)}"

    def direction(self, gradient: Tensor) -> Tensor:
        """The unit step that gains most along `gradient`. In L1 and L0 it is that of L2."""
        return NORMS[self.norm].direction(gradient)

    def around(self, x: Tensor, *, exact: bool = False) -> "Ball":
        return Ball(self, x, exact)

    def project(self, points: Tensor, around: Tensor) -> Tensor:
        return self.around(around).project(points)

    def random_point(self, x: Tensor) -> Tensor:
        return NORMS[self.norm].random_point(x, self.eps)

    def distance(self, points: Tensor, x: Tensor) -> Tensor:
        return NORMS[self.norm].length(points - x)

    def contains(self, points: Tensor, x: Tensor) -> Tensor:
        """Whether each point is allowed, with room for rounding. A point with a NaN is not."""
        in_box = ((points >= -ROUNDING) & (points <= 1 + ROUNDING)).flatten(1).all(1)
        return in_box & (self.distance(points, x) <= self.eps + NORMS[self.norm].slack(self.eps, x[0].numel()))


class Ball:
    """A threat around one batch of images, with a `project` function that is prepared once.

    In L2, the usual projection shrinks and then clips, which wastes the budget spent on clipped pixels. `exact`
    projects onto the intersection of the ball and [0, 1] instead, as the other norms always do.
    """

    def __init__(self, threat: Threat, x: Tensor, exact: bool) -> None:
        self.threat, self.x, self.exact = threat, x, exact
        self.project = NORMS[threat.norm].projection(x, threat.eps, exact)

    def __getitem__(self, rows: Tensor) -> "Ball":
        return Ball(self.threat, self.x[rows], self.exact)
