import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.defenses.base import LossDefense, defenses
from rvbench.defenses.training.stage import Batch


@defenses.register("gaussian")
class GaussianNoise(LossDefense):
    """Training on images with Gaussian noise: the base model that `certify --sigma` smooths."""

    citation = "Cohen, Rosenfeld and Kolter, ICML 2019"
    replayable = True

    train_sigma: float = 0.25

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return functional.cross_entropy(model(self._noisy(batch.x)), batch.y)

    def validate(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return super().validate(model, self._noisy(x), y)

    def _noisy(self, x: Tensor) -> Tensor:
        return x + self.train_sigma * torch.randn_like(x)
