import torch
from torch import Tensor

from rvbench.attacks.ascent import ascend, expected_loss
from rvbench.attacks.base import attacks
from rvbench.attacks.fgsm import FGSM
from rvbench.attacks.losses import cross_entropy
from rvbench.core.target import Target
from rvbench.core.threat import Threat


@attacks.register("ll_fgsm")
class LeastLikelyFGSM(FGSM):
    """One step from a random start towards the class that the model finds least likely."""

    citation = "Kurakin, Goodfellow and Bengio, ICLR 2017; Lin et al., CIKM 2024, Eq. 3"

    printed_sign: bool = False  # add the gradient, as Eq. 3 prints it, which moves away from that class
    one_pass: bool = False  # take the class at the random start, from the gradient's own pass

    added_settings = ("one_pass",)

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        with torch.no_grad():
            classes = y if self.one_pass else target.draws(x, self.draws).mean(0).argmin(1)

        def loss(logits: Tensor, least_likely: Tensor) -> Tensor:
            wanted = logits.detach().mean(0).argmin(1) if self.one_pass else least_likely
            return (1 if self.printed_sign else -1) * cross_entropy(logits, wanted)

        return ascend(expected_loss(target, classes, loss, self.draws), threat.around(x), threat.random_point(x), [1.0])

    def expected_passes(self, target: Target) -> int:
        return (1 if self.one_pass else 2) * super().expected_passes(target)
