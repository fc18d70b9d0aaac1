"""What every network starts from."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Task:
    """The images and classes that a network is built for."""

    channels: int
    height: int
    width: int
    classes: int


class Standardize(nn.Module):
    """Standardises each channel. The trainer sets the statistics, and they are stored with the weights."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.full((channels, 1, 1), 0.5))
        self.register_buffer("std", torch.full((channels, 1, 1), 0.25))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class Network(nn.Module):
    """A classifier made of a feature extractor and a head."""

    head: nn.Module
    width: int  # of the features

    def layer_outputs(self, x: Tensor) -> list[Tensor]:
        """Hidden layers from first to last: maps (B, C, H, W), taken before their ReLU, or tokens (B, M, D)."""
        raise NotImplementedError

    def features(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))
