from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional

from rvbench.attacks.pgd import PGD
from rvbench.core.method import Profiles
from rvbench.defenses.base import LossDefense, defenses
from rvbench.defenses.training.optimizers import OptimizerName, ScheduleName
from rvbench.defenses.training.stage import Batch
from rvbench.defenses.training.validation import accuracy_under


class AdversarialTraining(LossDefense):
    """What the adversarial-training baselines share: the backbone and optimiser of Lin et al., and early stopping."""

    arch: str = "vit_base"
    batch_size: int = 512
    optimizer: OptimizerName = "adamw"
    lr: float = 2e-4
    weight_decay: float = 0.05
    schedule: ScheduleName = "cosine"
    warmup: float = 0.1
    clip_norm: float = 1.0
    keep_best: bool = True

    profiles: ClassVar[Profiles] = {
        "quick": {"arch": "vit_mini", "epochs": 20, "batch_size": 64, "lr": 5e-3, "validate_after": 0.85},
        "small": {"arch": "vit_slim", "epochs": 7, "batch_size": 128, "lr": 3e-3},
        "fashion": {"train_eps": 0.1},
    }

    def validate(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return accuracy_under(PGD(steps=10), self.threat, model)(x, y)


@defenses.register("pgd_at")
class PGDTraining(AdversarialTraining):
    """Training on the points that PGD finds."""

    citation = "Madry et al., ICLR 2018; early stopping from Rice, Wong and Kolter, ICML 2020"

    attack_steps: int = 10
    attack_step_size: float = 0.25  # as a fraction of train_eps

    profiles: ClassVar[Profiles] = {
        "quick": {"attack_steps": 3, "attack_step_size": 0.5},
        "small": {"attack_steps": 3, "attack_step_size": 0.5},
    }

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        attack = PGD(steps=self.attack_steps, step_size=self.attack_step_size)
        return functional.cross_entropy(model(self.craft(attack, model, batch.x, batch.y)), batch.y)
