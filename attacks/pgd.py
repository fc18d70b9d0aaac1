from torch import Tensor

from rvbench.attacks.ascent import ascend, expected_loss
from rvbench.attacks.base import Attack, attacks
from rvbench.attacks.sparse_ascent import sparse_search
from rvbench.core.norms import NORMS
from rvbench.core.target import Target
from rvbench.core.threat import Threat


@attacks.register("pgd")
class PGD(Attack):
    """Projected gradient ascent on the cross-entropy with a fixed step; returns the last iterate (L1, L0: the best)."""

    citation = "Madry et al., ICLR 2018"
    norms = ("linf", "l2", "l1", "l0")

    steps: int = 20
    step_size: float = 0.25  # as a fraction of eps; `Stepper` says what it is in L1 and L0
    random_start: bool = True
    draws: int = 10  # gradients averaged over a randomised model

    def __post_init__(self) -> None:
        self.require_positive("steps", "step_size", "draws")

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        start = threat.random_point(x) if self.random_start else x
        objective = expected_loss(target, y, draws=self.draws)
        if NORMS[threat.norm].is_sparse:
            return sparse_search(objective, threat, x, start, self.step_size, self.steps)
        return ascend(objective, threat.around(x), start, [self.step_size] * self.steps)

    def expected_passes(self, target: Target) -> int:
        return self.steps * (self.draws if target.randomized else 1)
