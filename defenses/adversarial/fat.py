from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional

from rvbench.attacks.pgd import PGD
from rvbench.core.method import Profiles
from rvbench.core.model import frozen
from rvbench.core.target import Target
from rvbench.core.threat import Threat
from rvbench.defenses.adversarial.pgd_at import AdversarialTraining
from rvbench.defenses.base import defenses
from rvbench.defenses.training.optimizers import ScheduleName
from rvbench.defenses.training.stage import Batch

FAST_STEP_SIZE = 1.25  # 10/255 at a radius of 8/255


def adversarial_loss(model: nn.Module, batch: Batch, attack: PGD, threat: Threat) -> Tensor:
    """Unlike `Defense.craft`, this attacks the model in training mode, as Wong et al. do."""
    with frozen(model):
        x_adv = attack(Target(model), batch.x, batch.y, threat)
    return functional.cross_entropy(model(x_adv), batch.y)


@defenses.register("fat")
class FastTraining(AdversarialTraining):
    """Fast adversarial training: one gradient step from a random start."""

    citation = "Wong, Rice and Kolter, ICLR 2020"
    replayable = True

    schedule: ScheduleName = "linear"  # with the warm-up, a triangle
    warmup: float = 0.5
    attack_step_size: float = FAST_STEP_SIZE  # as a fraction of train_eps

    profiles: ClassVar[Profiles] = {
        "quick": {"epochs": 30},
        "small": {"epochs": 12},
        "medium": {"epochs": 16, "warmup": 0.05},
        "gpu": {"arch": "wrn28_10", "epochs": 15, "batch_size": 256, "validate_after": 0.5}
        | {"optimizer": "sgd", "lr": 0.2, "weight_decay": 5e-4, "clip_norm": 0.0},
        "small/tiny-imagenet": {"warmup": 0.1},  # under the slower rise, the model settles on a constant output
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("attack_step_size")

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return adversarial_loss(model, batch, PGD(steps=1, step_size=self.attack_step_size), self.threat)
