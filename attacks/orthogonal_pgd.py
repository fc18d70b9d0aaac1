from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from rvbench.attacks.ascent import LossAndMargin, expected_loss, gradient_of, search, without_component
from rvbench.attacks.base import Attack, attacks
from rvbench.attacks.losses import margin
from rvbench.core.method import Profiles
from rvbench.core.model import Guarded
from rvbench.core.target import Target
from rvbench.core.threat import Threat

# Above the inverse hyperbolic sine of any float32, so that every misclassified point outranks every other.
_NOT_FOOLED = 100.0


@attacks.register("orthogonal_pgd")
class OrthogonalPGD(Attack):
    """Fools the classifier, then quiets its detector, with steps that leave the other goal alone."""

    citation = "Bryniarski, Hingun, Pachuca, Wang and Carlini, ICLR 2022"
    knows_detector = True

    steps: int = 100
    step_size: float = 0.125  # as a fraction of eps
    selective: bool = False  # follow one gradient at a time as it is, without removing the other's component
    confidence: float = 0.05  # the margin above which steps go to the detector
    draws: int = 10  # gradients averaged over a randomised model

    profiles: ClassVar[Profiles] = {"quick": {"steps": 50, "draws": 1}, "small": {"draws": 2}}

    def __post_init__(self) -> None:
        self.require_positive("steps", "step_size", "draws")

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        ball, steps = threat.around(x, exact=True), [self.step_size] * self.steps
        if not isinstance(target.model, Guarded):
            stop_above = torch.inf if target.randomized else self.confidence
            return search(expected_loss(target, y, margin, self.draws), ball, x, steps, stop_above=stop_above).point
        return search(partial(self._objective, target, y), ball, x, steps, stop_above=torch.inf).point

    def expected_passes(self, target: Target) -> int:
        return self.steps * (self.draws if target.randomized else 2 if isinstance(target.model, Guarded) else 1)

    def _objective(self, target: Target, y: Tensor, points: Tensor, rows: Tensor) -> LossAndMargin:
        """A loss whose gradient is the step to take, and a rank that favours the quietest misclassified point."""
        draws = [target.guarded(points, surrogate=True) for _ in range(self.draws if target.randomized else 1)]
        fooling = torch.stack([margin(logits, y[rows]) for logits, _ in draws]).mean(0)
        quiet = -torch.stack([alarm for _, alarm in draws]).mean(0)
        real_fooling, real_quiet = fooling.detach(), quiet.detach()
        if not target.randomized:  # one draw of a randomised model would say no more than its surrogate's mean
            with torch.no_grad():
                logits, alarm = target.guarded(points)
            real_fooling, real_quiet = margin(logits, y[rows]), -alarm
        rank = torch.where(real_fooling > 0, real_quiet.asinh().clamp_min(-_NOT_FOOLED), real_fooling - _NOT_FOOLED)
        is_fooled = real_fooling > self.confidence
        followed = torch.where(is_fooled, quiet, fooling)
        if self.selective or not torch.is_grad_enabled():
            return LossAndMargin(followed, rank)
        spared = torch.where(is_fooled, fooling, quiet)
        step = without_component(gradient_of(followed, points), gradient_of(spared, points))
        return LossAndMargin((points * step).sum((1, 2, 3)), rank)
