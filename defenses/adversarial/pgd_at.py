from dataclasses import replace
from functools import partial
from typing import ClassVar, Self

from torch import Tensor, nn
from torch.nn import functional

from rvbench.attacks.pgd import PGD
from rvbench.core.errors import UserError
from rvbench.core.method import Profiles
from rvbench.defenses.base import LossDefense, defenses
from rvbench.defenses.networks.pretrained import PretrainedViT
from rvbench.defenses.networks.vit import ViT
from rvbench.defenses.training.optimizers import OptimizerName, ScheduleName
from rvbench.defenses.training.stage import Batch, Stage, TrainingContext
from rvbench.defenses.training.validation import accuracy_under
from rvbench.defenses.warm_start import WarmStart


class AdversarialTraining(WarmStart, LossDefense):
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
    eps_warmup: float = 0.0  # share of training over which the radius rises from 0
    extra_data: str = ""  # an .npz file of further or generated images
    extra_share: float = 0.7  # of each batch, as in Wang et al., ICML 2023

    added_settings: ClassVar[tuple[str, ...]] = ("eps_warmup", "extra_data", "extra_share")
    ignored_by_weights = (*WarmStart.ignored_by_weights, "extra_data")  # the file's contents count instead
    profiles: ClassVar[Profiles] = {
        "quick": {"arch": "vit_mini", "epochs": 20, "batch_size": 64, "lr": 5e-3, "validate_after": 0.85},
        "small": {"arch": "vit_slim", "epochs": 7, "batch_size": 128, "lr": 3e-3},
        "medium": {"arch": "timm_tiny", "epochs": 9, "batch_size": 64, "lr": 4e-4, "eps_warmup": 0.3}
        | {"schedule": "linear", "warmup": 0.05, "validate_after": 0.99},
        "fashion": {"train_eps": 0.1},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eps_warmup > 1:
            raise UserError(f"The setting eps_warmup is a share of training and at most 1, not {self.eps_warmup}.")
        self.require_shares("extra_share")
        if not self.extra_data and self.extra_share != type(self).extra_share:
            raise UserError("The setting extra_share is for extra images. Give them with --set extra_data=FILE.npz.")
        if self.pretrained and not self.arch.startswith("timm"):
            raise UserError(
                f"The arch {self.arch} cannot start from {self.pretrained}. Use timm_tiny or timm_small, or train "
                "from scratch with --set pretrained=."
            )

    def extra_images(self) -> tuple[str, float]:
        return self.extra_data, self.extra_share

    def start_from(self, vit: PretrainedViT, model: nn.Module) -> None:
        assert isinstance(model, ViT)
        vit.copy_to(model.normalize, model.embedding, model.blocks)

    def at(self, batch: Batch) -> Self:
        """The defense with the radius that training has reached. A full one at once would undo a warm start."""
        if batch.progress >= self.eps_warmup:
            return self
        return replace(self, train_eps=self.train_eps * batch.progress / self.eps_warmup)

    def stage(self, model: nn.Module) -> Stage:
        return replace(
            super().stage(model),
            loss=lambda batch: self.at(batch).loss(model, batch),
            replayable=self.replayable and not self.eps_warmup,
        )

    def validate(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return accuracy_under(PGD(steps=10), self.threat, model)(x, y)


@defenses.register("pgd_at")
class PGDTraining(AdversarialTraining):
    """Training on the points that PGD finds."""

    citation = "Madry et al., ICLR 2018; early stopping from Rice, Wong and Kolter, ICML 2020"
    replayable = True

    attack_steps: int = 10
    attack_step_size: float = 0.25  # as a fraction of train_eps
    adapt_epochs: int = 0  # on clean images, before the others; only from a pretrained ViT

    added_settings = ("adapt_epochs",)
    profiles: ClassVar[Profiles] = {
        "quick": {"attack_steps": 3, "attack_step_size": 0.5},
        "small": {"attack_steps": 3, "attack_step_size": 0.5},
        "medium/cifar100": {"adapt_epochs": 6, "epochs": 7},
    }

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        attack = PGD(steps=self.attack_steps, step_size=self.attack_step_size)
        return functional.cross_entropy(model(self.craft(attack, model, batch.x, batch.y)), batch.y)

    def stages(self, model: nn.Module, context: TrainingContext) -> list[Stage]:
        adversarial = self.stage(model)
        if not (self.pretrained and self.adapt_epochs):
            return [adversarial]
        clean = replace(
            adversarial,
            name="adaptation",
            loss=partial(LossDefense.loss, self, model),
            epochs=self.adapt_epochs,
            validate=partial(LossDefense.validate, self, model),
        )
        return [clean, adversarial]
