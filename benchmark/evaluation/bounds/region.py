"""Every point that the judge would allow around one image."""

from torch import Tensor

from rvbench.core.errors import UserError
from rvbench.core.norms import NORMS
from rvbench.core.norms.base import ROUNDING
from rvbench.core.threat import Threat
from rvbench.evaluation.bounds.graph import UNIT_ROUNDOFF

DUAL_ORDERS = {"linf": 1, "l2": 2}


def require_supported_norm(threat: Threat) -> None:
    if threat.norm not in DUAL_ORDERS:
        raise UserError(f"Bounds are proven in linf and l2, but not in {threat.norm}. Use --norm linf or --norm l2.")


class Region:
    """The image has the shape (1, C, H, W) and the type float64."""

    def __init__(self, threat: Threat, image: Tensor) -> None:
        norm, size = NORMS[threat.norm], image.numel()
        self.image, self.is_box, self.dual_order = image, norm.is_box, DUAL_ORDERS[threat.norm]
        # The judge allows some slack, and measures the distance in float32.
        roundings = 4 if norm.is_box else 4 + size / 2
        self.radius = (threat.eps + norm.slack(threat.eps, size)) * (1 + UNIT_ROUNDOFF) ** roundings
        self.low = (image - self.radius).clamp(min=-2 * ROUNDING)
        self.high = (image + self.radius).clamp(max=1 + 2 * ROUNDING)

    def reach(self, weights: Tensor) -> Tensor:
        """How far each weighted sum of the pixels can move within the ball, whatever the image."""
        return self.radius * weights.flatten(1).norm(self.dual_order, 1)

    def minimum(self, weights: Tensor) -> Tensor:
        """A lower bound on each weighted sum of the pixels. In L2, it is exact if the ball lies within [0, 1]."""
        in_box = minimum_between(weights, self.low, self.high)
        return in_box if self.is_box else in_box.maximum(weighted(weights, self.image) - self.reach(weights))


def weighted(weights: Tensor, values: Tensor) -> Tensor:
    """The sum of the values under each row of weights."""
    return weights.reshape(len(weights), -1) @ values.flatten()


def minimum_between(weights: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return weighted(weights, (low + high) / 2) - weighted(weights.abs(), (high - low) / 2)
