"""Adaptive diversity promoting ensembles."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.attacks.losses import without_class
from rvbench.core.errors import UserError
from rvbench.core.method import Profiles
from rvbench.core.model import Ensemble, log_mean_probability
from rvbench.defenses.base import LossDefense, defenses
from rvbench.defenses.ensembles.vanilla import EnsembleDefense, classification_loss
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.optimizers import OptimizerName
from rvbench.defenses.training.stage import Batch


def ensemble_entropy(member_logits: Tensor) -> Tensor:
    log_probability = log_mean_probability(member_logits)
    return -(log_probability.exp() * log_probability).sum(1)


def log_volume(member_logits: Tensor, y: Tensor) -> Tensor:
    """Per image, log det(A A' + 1e-6 I). Row m of A is member m's wrong-class probabilities, at unit length."""
    # A softmax over the wrong classes alone has the same direction, and cannot underflow.
    rows = functional.normalize(without_class(member_logits, y).softmax(-1), dim=-1).transpose(0, 1)
    ridge = 1e-6 * torch.eye(len(member_logits), device=y.device)
    return torch.linalg.slogdet(rows @ rows.mT + ridge).logabsdet


@defenses.register("adp")
class ADP(EnsembleDefense):
    """An ensemble whose members rank the wrong classes differently."""

    citation = "Pang et al., ICML 2019"

    arch: str = "resnet20"
    batch_size: int = 64
    optimizer: OptimizerName = "adam"
    lr: float = 1e-3
    weight_decay: float = 2e-4
    entropy_weight: float = 2.0  # alpha
    diversity_weight: float = 0.5  # beta

    profiles: ClassVar[Profiles] = {
        "quick": {**LossDefense.profiles["quick"], "epochs": 16},
        "small": {**LossDefense.profiles["small"], "epochs": 10, "batch_size": 100},
    }

    def build(self, task: Task) -> nn.Module:
        if self.members >= task.classes:
            raise UserError(
                f"ADP needs more classes than members, but has {task.classes} classes and {self.members} members. "
                "Lower members with --set, or choose another ensemble."
            )
        return super().build(task)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        assert isinstance(model, Ensemble)
        logits = model.member_logits(batch.x).float()
        with torch.autocast(batch.x.device.type, enabled=False):
            reward = self.entropy_weight * ensemble_entropy(logits) + self.diversity_weight * log_volume(
                logits, batch.y
            )
        return self.members * classification_loss(logits, batch.y) - reward.mean()
