"""Transferability-reduced smooth ensembles."""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from rvbench.attacks.ascent import LossAndMargin, ascend
from rvbench.core.method import Profiles
from rvbench.core.model import Ensemble, frozen
from rvbench.core.radius import parse_eps
from rvbench.core.threat import Threat
from rvbench.defenses.base import LossDefense, defenses
from rvbench.defenses.ensembles.vanilla import EnsembleDefense
from rvbench.defenses.training.optimizers import OptimizerConfig, OptimizerName
from rvbench.defenses.training.stage import Batch, Stage


def loss_and_gradients(model: Ensemble, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of the members' batch-mean cross-entropies, and each one's input gradient (M, B, pixels) with a graph."""
    x = x if x.requires_grad else x.detach().requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):  # the fused attention kernels have no second derivative
        losses = [functional.cross_entropy(member(x), y) for member in model.members]
    gradients = [torch.autograd.grad(loss, x, create_graph=True)[0].flatten(1) for loss in losses]
    return torch.stack(losses).sum(), torch.stack(gradients)


def similarity(gradients: Tensor) -> Tensor:
    """The mean absolute cosine over pairs of members and images."""
    first, second = torch.triu_indices(len(gradients), len(gradients), 1, device=gradients.device)
    return functional.cosine_similarity(gradients[first], gradients[second], dim=2).abs().mean()


def roughness(gradients: Tensor) -> Tensor:
    """Per image, twice the squared length of the gradient, averaged over members."""
    return 2 * gradients.square().sum(2).mean(0)


@defenses.register("trs")
class TRS(EnsembleDefense):
    """An ensemble of smooth members whose input gradients are orthogonal."""

    citation = "Yang et al., NeurIPS 2021"

    arch: str = "resnet20"
    epochs: int = 120
    optimizer: OptimizerName = "adam"
    lr: float = 1e-3
    weight_decay: float = 1e-4
    similarity_weight: float = 40.0  # lambda_a
    smoothness_weight: float = 2.5  # lambda_b; its term falls with the square of batch_size
    search_steps: int = 6  # towards the roughest point near an image; 0 measures at the image itself
    first_eps: float = 0.01  # the radius of that search grows from here to train_eps
    train_eps: float = 0.03

    profiles: ClassVar[Profiles] = {
        "quick": {**LossDefense.profiles["quick"], "epochs": 6, "search_steps": 0},
        "small": {**LossDefense.profiles["small"], "epochs": 2, "search_steps": 0}
        | {"similarity_weight": 10.0, "smoothness_weight": 10.0},
        "fashion": {"similarity_weight": 10.0, "smoothness_weight": 10.0, "first_eps": 0.1, "train_eps": 0.2},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_eps(self.first_eps, "linf")

    def optimizer_config(self) -> OptimizerConfig:
        return replace(super().optimizer_config(), drops=(1 / 3, 2 / 3))

    def stage(self, model: nn.Module) -> Stage:
        return replace(super().stage(model), divisible=False)

    def rough_points(self, model: Ensemble, batch: Batch) -> Tensor:
        """The batch with its second half moved to where the members' gradients are largest."""
        half = len(batch.y) // 2
        x, y = batch.x[half:], batch.y[half:]
        threat = Threat("linf", self.first_eps + (self.train_eps - self.first_eps) * batch.epoch / self.epochs)

        def objective(points: Tensor, rows: Tensor) -> LossAndMargin:
            value = roughness(loss_and_gradients(model, points, y)[1])
            return LossAndMargin(value, -value)

        with frozen(model):
            moved = ascend(objective, threat.around(x), threat.random_point(x), [1 / 3] * self.search_steps)
        return torch.cat([batch.x[:half], moved])

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        assert isinstance(model, Ensemble)
        classification, gradients = loss_and_gradients(model, batch.x, batch.y)
        loss = classification + self.similarity_weight * similarity(gradients)
        if self.search_steps:
            _, gradients = loss_and_gradients(model, self.rough_points(model, batch), batch.y)
        return loss + self.smoothness_weight * roughness(gradients).mean()
