"""Wide residual networks (Zagoruyko and Komodakis, 2016), in the form that adversarial training uses."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

from rvbench.defenses.networks.layers import Network, Standardize, Task

Activation = Callable[[Tensor], Tensor]


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return layer


class WideBlock(nn.Module):
    """Each convolution follows its batch norm and activation."""

    def __init__(self, inputs: int, width: int, stride: int, activation: Activation) -> None:
        super().__init__()
        self.activation = activation
        self.first_norm, self.first = nn.BatchNorm2d(inputs), _convolution(inputs, width, 3, stride)
        self.second_norm, self.second = nn.BatchNorm2d(width), _convolution(width, width, 3, 1)
        self.shortcut = None if (inputs, stride) == (width, 1) else _convolution(inputs, width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activation(self.first_norm(x))
        residual = self.second(self.activation(self.second_norm(self.first(activated))))
        return residual + (x if self.shortcut is None else self.shortcut(activated))


class WideResNet(Network):
    def __init__(self, task: Task, depth: int, widening: int, activation: Activation = functional.relu) -> None:
        super().__init__()
        self.normalize, self.activation, self.width = Standardize(task.channels), activation, 16
        self.stem = _convolution(task.channels, self.width, 3, 1)
        self.blocks = nn.Sequential()
        for stage in range(3):
            for block in range((depth - 4) // 6):
                width = 16 * widening * 2**stage
                self.blocks.append(WideBlock(self.width, width, 2 if stage and not block else 1, activation))
                self.width = width
        self.norm = nn.BatchNorm2d(self.width)
        self.head = nn.Linear(self.width, task.classes)

    def layer_outputs(self, x: Tensor) -> list[Tensor]:
        outputs = [self.stem(self.normalize(x))]
        for block in self.blocks:
            outputs.append(block(outputs[-1]))
        return outputs

    def features(self, x: Tensor) -> Tensor:
        return self.activation(self.norm(self.blocks(self.stem(self.normalize(x))))).mean((2, 3))
