"""Residual networks for small images (He et al., 2016)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rvbench.defenses.networks.layers import Network, Standardize, Task


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.first = _convolution(inputs, width, 3, stride)
        self.second = _convolution(width, width, 3, 1)
        self.shortcut = nn.Identity() if (inputs, stride) == (width, 1) else _convolution(inputs, width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


class ResNet(Network):
    def __init__(self, task: Task, widths: Sequence[int], blocks: int, stem_stride: int = 1) -> None:
        super().__init__()
        self.normalize = Standardize(task.channels)
        self.stem = _convolution(task.channels, widths[0], 3, stem_stride)
        self.blocks = nn.Sequential()
        self.width = widths[0]
        for stage, width in enumerate(widths):
            for block in range(blocks):
                self.blocks.append(ResidualBlock(self.width, width, 2 if stage and not block else 1))
                self.width = width
        self.head = nn.Linear(self.width, task.classes)

    def layer_outputs(self, x: Tensor) -> list[Tensor]:
        outputs = [self._stem(x)]
        for block in self.blocks:
            assert isinstance(block, ResidualBlock)
            entering = outputs[-1].relu()
            outputs.append(block.first(entering))
            outputs.append(block.second(outputs[-1].relu()) + block.shortcut(entering))
        return outputs

    def features(self, x: Tensor) -> Tensor:
        return self.blocks(self._stem(x).relu_()).mean((2, 3))

    def _stem(self, x: Tensor) -> Tensor:
        # `to` sets the strides even for one channel, where `contiguous` would leave them.
        return self.stem(self.normalize(x).to(memory_format=torch.channels_last))
