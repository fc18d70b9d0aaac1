from torch import Tensor

from rvbench.attacks.ascent import ascend, expected_loss
from rvbench.attacks.base import Attack, attacks
from rvbench.core.target import Target
from rvbench.core.threat import Threat


@attacks.register("fgsm")
class FGSM(Attack):
    """One step of the whole radius along the gradient of the cross-entropy."""

    citation = "Goodfellow, Shlens and Szegedy, ICLR 2015"

    draws: int = 10  # gradients averaged over a randomised model

    def __post_init__(self) -> None:
        self.require_positive("draws")

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        return ascend(expected_loss(target, y, draws=self.draws), threat.around(x), x, [1.0])

    def expected_passes(self, target: Target) -> int:
        return self.draws if target.randomized else 1
