from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.attacks.ascent import ascend, expected_loss
from rvbench.core.method import Profiles
from rvbench.core.model import eval_mode, frozen
from rvbench.core.target import Target
from rvbench.defenses.adversarial.pgd_at import AdversarialTraining
from rvbench.defenses.base import defenses
from rvbench.defenses.training.stage import Batch

_START_NOISE = 0.001  # the divergence has no gradient at the image itself


def divergence(clean_logits: Tensor, logits: Tensor) -> Tensor:
    """KL(p(clean) || p) of each image."""
    log_p, log_q = clean_logits.float().log_softmax(-1), logits.float().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


@defenses.register("trades")
class TRADES(AdversarialTraining):
    """Clean cross-entropy plus the largest change of the prediction within the ball."""

    citation = "Zhang et al., ICML 2019"
    replayable = True

    beta: float = 6.0  # weight of the divergence
    attack_steps: int = 10
    attack_step_size: float = 0.007 / 0.031  # as a fraction of train_eps

    profiles: ClassVar[Profiles] = {
        "quick": {"attack_steps": 3, "attack_step_size": 0.5},
        "small": {"attack_steps": 3, "attack_step_size": 0.5, "epochs": 5},
        "medium": {"epochs": 6},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("attack_steps", "attack_step_size")

    def most_divergent(self, model: nn.Module, x: Tensor) -> Tensor:
        with eval_mode(model), frozen(model):
            clean = model(x)
            objective = expected_loss(Target(model), clean.argmax(1), lambda logits, _: divergence(clean, logits))
            start = x + _START_NOISE * torch.randn_like(x)
            return ascend(objective, self.threat.around(x), start, [self.attack_step_size] * self.attack_steps)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        x_adv = self.most_divergent(model, batch.x)
        clean = model(batch.x)
        return functional.cross_entropy(clean, batch.y) + self.beta * divergence(clean, model(x_adv)).mean()
