"""The member network of Verma and Swami: one trunk, and a small network of its own for every bit."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from rvbench.defenses.networks.layers import Task


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2), nn.ELU()]


class BitHead(nn.Module):
    def __init__(self, task: Task, trunk_width: int) -> None:
        super().__init__()
        self.shallow = nn.Sequential(
            *_convolution(1, 16, 5, 2), *_convolution(16, 16, 3, 2), *_convolution(16, 16, 3, 2)
        )
        self.joined = nn.Sequential()
        for inputs in (trunk_width + 16, 16):
            self.joined.extend([nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(inputs, 16, 2), nn.ELU()])
        self.joined.append(nn.Flatten())
        for inputs, outputs in pairwise((16 * -(-task.height // 8) * -(-task.width // 8), 16, 8, 4)):
            self.joined.extend([nn.Linear(inputs, outputs), nn.ELU()])
        self.joined.extend([nn.Linear(4, 2), nn.Linear(2, 1)])

    def forward(self, grey: Tensor, trunk: Tensor) -> Tensor:
        return self.joined(torch.cat([self.shallow(grey), trunk], 1))


class BitNetwork(nn.Module):
    """Has `task.classes` outputs, each the logit of one bit."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        layers, inputs = [], task.channels
        for width, kernel in ((32, 5), (64, 3), (128, 3)):
            for size, stride in ((kernel, 1), (kernel, 1), (3, 2)):
                layers += [*_convolution(inputs, width, size, stride), nn.BatchNorm2d(width)]
                inputs = width
        self.trunk = nn.Sequential(*layers[:-1])  # the last convolution has no batch norm
        self.heads = nn.ModuleList(BitHead(task, inputs) for _ in range(task.classes))

    def forward(self, x: Tensor) -> Tensor:
        x = x - 0.5
        grey, trunk = x.mean(1, keepdim=True), self.trunk(x)
        return torch.cat([head(grey, trunk) for head in self.heads], 1)
