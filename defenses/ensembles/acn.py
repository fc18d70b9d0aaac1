"""Adversarial Contrastive Network ensembles."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from rvbench.core.distributed import gathered, processes
from rvbench.core.method import Profiles
from rvbench.core.model import Ensemble
from rvbench.core.seeds import seeded
from rvbench.defenses.base import defenses
from rvbench.defenses.ensembles.vanilla import AdversarialVanilla, Vanilla, classification_loss
from rvbench.defenses.networks import network
from rvbench.defenses.networks.layers import Network, Task
from rvbench.defenses.training.stage import Batch, Stage


class ProjectedEnsemble(Ensemble):
    """An ensemble with the network H that maps every member's features into one shared space."""

    def __init__(self, members: Iterable[Network], width: int) -> None:
        super().__init__(members)
        hidden, latent = (256, 64) if width >= 512 else (64, 32)
        self.projector = nn.Sequential()
        for inputs, outputs in ((width, max(width, 64)), (max(width, 64), hidden), (hidden, latent)):
            self.projector.extend([nn.Linear(inputs, outputs), nn.ReLU()])


def _similarities(latents: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Cosines between all M x B latents, and which pairs are positives and negatives. Both span two members."""
    members, images = latents.shape[:2]
    unit = functional.normalize(latents.flatten(0, 1), dim=1, eps=1e-6)  # the last ReLU can give a zero vector
    member, label = torch.arange(members, device=y.device).repeat_interleave(images), y.repeat(members)
    other_member, same_class = member[:, None] != member, label[:, None] == label
    return unit @ unit.T, other_member & same_class, other_member & ~same_class


def _mean_over(positives: Tensor, values: Tensor) -> Tensor:
    return ((values * positives).sum(1) / positives.sum(1)).mean()


def contrastive_loss(latents: Tensor, y: Tensor, temperature: float) -> Tensor:
    """Eq. 2, for latents (M, B, D). Each denominator holds the negatives and that one positive."""
    cosines, positives, negatives = _similarities(latents, y)
    scores = cosines / temperature
    # A finite filler, because a batch of one class has no negatives and -inf would give NaN gradients.
    against = scores.masked_fill(~negatives, -1e9).logsumexp(1, keepdim=True)
    return _mean_over(positives, functional.softplus(against - scores))


def diversity_loss(latents: Tensor, y: Tensor) -> Tensor:
    """Eq. 3: the mean cosine between different members' latents of one class."""
    cosines, positives, _ = _similarities(latents, y)
    return _mean_over(positives, cosines)


def _gradient_norm(loss: Tensor, module: nn.Module) -> Tensor:
    gradients = torch.autograd.grad(loss, list(module.parameters()), retain_graph=True, materialize_grads=True)
    return torch.stack([each.norm() for each in gradients]).norm()


@defenses.register("acn")
class ACN(Vanilla):
    """An ensemble whose members learn features that a contrastive projector cannot align."""

    citation = "Adversarial Contrastive Network Ensembles (anonymous submission)"
    replayable = True

    diversity_weight: float = 0.075  # lambda
    temperature: float = 0.07

    profiles: ClassVar[Profiles] = {"fashion": {"diversity_weight": 0.02}}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("temperature")

    def build(self, task: Task) -> nn.Module:
        members = [network(self.arch, task) for _ in range(self.members)]
        return ProjectedEnsemble(members, members[0].width)

    def losses(self, model: ProjectedEnsemble, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """L_c, which moves heads and extractors; L_cont, the projector only; and L_div, the extractors only."""
        features, logits = self.member_outputs(model, batch)
        with torch.autocast(batch.x.device.type, enabled=False):
            unit, y = gathered(functional.normalize(features.float(), dim=-1), 1), gathered(batch.y)
            fixed = {name: weights.detach() for name, weights in model.projector.named_parameters()}
            contrastive = contrastive_loss(model.projector(unit.detach()), y, self.temperature)
            diversity = diversity_loss(functional_call(model.projector, fixed, unit), y)
        return classification_loss(logits, batch.y), contrastive, diversity

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        assert isinstance(model, ProjectedEnsemble)
        classification, contrastive, diversity = self.losses(model, batch)
        batch.logged.update(classification_loss=classification, contrastive_loss=contrastive, diversity_loss=diversity)
        return classification + contrastive + self.diversity_weight * diversity

    def gradient_norms(self, model: nn.Module, batch: Batch) -> Tensor:
        """L_c, and the norms of the members' gradients of L_c and of lambda L_div. A copy spares batch norm's means."""
        assert isinstance(model, ProjectedEnsemble)
        model = copy.deepcopy(model).train().requires_grad_(True)
        classification, _, diversity = self.losses(model, batch)
        norms = [_gradient_norm(loss, model.members) for loss in (classification, self.diversity_weight * diversity)]
        return torch.stack([classification.detach(), *norms])

    def stage(self, model: nn.Module) -> Stage:
        def log_gradient_ratio(batch: Batch) -> None:
            if batch.step + 1 == batch.steps:
                with seeded("gradient ratio"):
                    _, of_classification, of_diversity = self.gradient_norms(model, batch)
                batch.logged["gradient_ratio"] = of_diversity / of_classification.clamp_min(1e-12)

        # A stage with a hook cannot be divided among processes.
        return replace(super().stage(model), before_step=log_gradient_ratio if processes() == 1 else None)


@defenses.register("acn_advt")
class AdversarialACN(AdversarialVanilla, ACN):
    """ACN with each member trained on its own PGD examples."""

    replayable = True

    attack_steps: int = 5
    diversity_weight: float = 0.2
