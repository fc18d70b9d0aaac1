import math

import torch
from torch import Tensor

from rvbench.attacks.ascent import cosine_steps, expected_loss, input_gradient
from rvbench.attacks.base import Attack, attacks
from rvbench.attacks.best_points import BestPoints
from rvbench.attacks.losses import margin
from rvbench.core.target import Target
from rvbench.core.threat import Threat, per_image


@attacks.register("sigma_zero")
class SigmaZero(Attack):
    """Lowers the margin and a smooth count of the changed pixels, and drops changes below a moving threshold."""

    citation = "Cinà et al., ICLR 2025"
    norms = ("l0",)

    steps: int = 1000
    sigma: float = 1e-3  # a pixel whose squared change is this large counts as half changed
    threshold: float = 0.3  # at the start
    draws: int = 10  # gradients averaged over a randomised model

    def __post_init__(self) -> None:
        self.require_positive("steps", "sigma", "draws")

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        """The paper counts channel values and seeks the fewest. Here the channels of a pixel count and drop together.

        An iterate with too many pixels is no success, so the last tenth of the run also tries each one's projection.
        """
        best, objective = BestPoints(target, x), expected_loss(target, y, margin, self.draws)
        rows, delta = torch.arange(len(x), device=x.device), torch.zeros_like(x)
        mean, square, threshold = delta.clone(), delta.clone(), x.new_full((len(x),), self.threshold)
        for step, rate in enumerate(cosine_steps(self.steps, 1.0, 0.1), 1):
            images = x[rows]
            points = (images + delta).clamp_(0, 1)
            gradient, current = input_gradient(objective, points, rows)
            best.offer(rows, points, current.margin.where(threat.contains(points, images), -math.inf))
            if step > 0.9 * self.steps:
                projected = threat.project(points, around=images)
                with torch.no_grad():
                    best.offer(rows, projected, objective(projected, rows).margin)

            fooled = current.margin > 0
            count_slope = 2 * self.sigma * delta / (delta.square().sum(1, keepdim=True) + self.sigma).square()
            slope = count_slope / x[0, 0].numel() - gradient * per_image(~fooled)
            slope /= slope.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-37)
            # Adam is written out, because rows leave its state as they succeed.
            mean, square = mean.lerp(slope, 0.1), square.lerp(slope.square(), 0.001)
            move = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-8)
            delta = (points - rate * move).clamp_(0, 1) - images
            threshold = (threshold + 0.01 * rate * (2.0 * fooled - 1)).clamp_(0, 1)
            delta *= delta.abs().amax(1, keepdim=True) >= per_image(threshold)

            active = best.is_active[rows]
            if not active.any():
                break
            if not active.all():
                rows, delta, mean, square, threshold = (each[active] for each in (rows, delta, mean, square, threshold))
        return best.points

    def expected_passes(self, target: Target) -> int:
        return round(1.1 * self.steps) * (self.draws if target.randomized else 1)
