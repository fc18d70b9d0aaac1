from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.attacks.fgsm import FGSM
from rvbench.attacks.pgd import PGD
from rvbench.core.errors import UserError
from rvbench.core.method import Profiles
from rvbench.core.model import Ensemble
from rvbench.defenses.base import LossDefense, defenses
from rvbench.defenses.networks import network
from rvbench.defenses.networks.layers import Network, Task
from rvbench.defenses.training.replay import side_by_side
from rvbench.defenses.training.stage import Batch
from rvbench.defenses.training.validation import accuracy_under

_PUBLISHED: dict[str, Any] = {"epochs": 1000, "batch_size": 100, "validate_every": 10}
_PUBLISHED |= {"optimizer": "adam", "lr": 1e-3, "weight_decay": 0.0, "schedule": "constant"}


class EnsembleDefense(LossDefense):
    """Members of one architecture that vote by their mean probability."""

    members: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.members < 2:
            raise UserError(f"An ensemble needs at least 2 members, not {self.members}.")

    def build(self, task: Task) -> nn.Module:
        return Ensemble(network(self.arch, task) for _ in range(self.members))


def classification_loss(member_logits: Tensor, y: Tensor) -> Tensor:
    """Eq. 1 of the ACN paper: the cross-entropy, averaged over members and images."""
    return functional.cross_entropy(member_logits.flatten(0, 1), y.repeat(len(member_logits)))


@defenses.register("vanilla")
class Vanilla(EnsembleDefense):
    """An ensemble with no diversity term: the baseline of the ACN paper."""

    citation = "Adversarial Contrastive Network Ensembles (anonymous submission), Eq. 1"
    replayable = True

    train_eps: float = 0.031  # also the radius of the FGSM that selects the epoch
    keep_best: bool = True
    attack_steps: int = 0  # of PGD against each member; 0 trains on clean images

    profiles: ClassVar[Profiles] = {
        # In a short schedule, FGSM alone would choose a half-trained epoch.
        "quick": {"epochs": 16, "validate_after": 0.75},
        "small": {"epochs": 10, "batch_size": 100, "shift": 2, "validate_after": 0.7},
        # ACN's diversity loss acts only once L_c nears 0, so the members must be able to memorise their images.
        "medium": _PUBLISHED | {"train_size": 5000, "shift": 0, "flip": False, "warmup": 0.0, "validate_after": 0.0},
        "paper": _PUBLISHED | {"shift": 2},
        "fashion": {"train_eps": 0.1, "shift": 0},
        "paper/fashion": {"arch": "resnet20"},
    }

    def member_inputs(self, model: Ensemble, batch: Batch) -> list[Tensor]:
        if not self.attack_steps:
            return [batch.x] * self.members
        attack = PGD(steps=self.attack_steps, step_size=1 / 3)
        return [self.craft(attack, member, batch.x, batch.y) for member in model.members]

    def member_outputs(self, model: Ensemble, batch: Batch) -> tuple[Tensor, Tensor]:
        """The members' features (M, B, D) and logits (M, B, K)."""

        def outputs(member: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
            assert isinstance(member, Network)
            features = member.features(x)
            return features, member.head(features)

        branches = [
            partial(outputs, *pair) for pair in zip(model.members, self.member_inputs(model, batch), strict=True)
        ]
        features, logits = zip(*side_by_side(branches, batch.x.device), strict=True)
        return torch.stack(features), torch.stack(logits)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        assert isinstance(model, Ensemble)
        batch.logged["classification_loss"] = classification_loss(self.member_outputs(model, batch)[1], batch.y)
        return batch.logged["classification_loss"]

    def validate(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return accuracy_under(FGSM(), self.threat, model)(x, y)


@defenses.register("vanilla_advt")
class AdversarialVanilla(Vanilla):
    """The plain ensemble with each member trained on its own PGD examples."""

    citation = "Adversarial Contrastive Network Ensembles (anonymous submission), Sec. 5"
    replayable = True

    attack_steps: int = 5

    profiles: ClassVar[Profiles] = {"quick": {"epochs": 6}, "small": {"epochs": 3}, "medium": {"epochs": 200}}
