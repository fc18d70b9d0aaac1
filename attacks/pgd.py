from torch import Tensor

from rvbench.attacks.ascent import ascend, expected_loss
from rvbench.attacks.base import Attack, attacks
from rvbench.core.target import Target
from rvbench.core.threat import Threat


@attacks.register("pgd")
class PGD(Attack):
    """Projected gradient ascent on the cross-entropy with a fixed step; returns the last iterate."""

    citation = "Madry et al., ICLR 2018"

    steps: int = 20
    step_size: float = 0.25  # as a fraction of eps
    random_start: bool = True
    draws: int = 10  # gradients averaged over a randomised model

    def __post_init__(self) -> None:
        self.require_positive("steps", "step_size", "draws")

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        start = threat.random_point(x) if self.random_start else x
        objective = expected_loss(target, y, draws=self.draws)
        return ascend(objective, threat.around(x), start, [self.step_size] * self.steps)

    def expected_passes(self, target: Target) -> int:
        return self.steps * (self.draws if target.randomized else 1)
