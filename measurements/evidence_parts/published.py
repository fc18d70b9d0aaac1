"""Networks of the evidence page, built from their authors' checkpoints.

python measurements/evidence.py --model measurements/evidence_parts/published.py:cifar10_oval_base --eps 2/255

The variable PUBLISHED_MODELS names a folder with clones of Verified-Intelligence/alpha-beta-CROWN and
locuslab/convex_adversarial.
"""

import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

from rvbench.models.normalization import Normalize

CROWN, CONVEX = Path("alpha-beta-CROWN/complete_verifier/models"), Path("convex_adversarial")
# The means and standard deviations that each group of models was trained with.
WONG = (0.485, 0.456, 0.406), (0.225, 0.225, 0.225)
ERAN_CIFAR = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)
RESNET_CIFAR = (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)
ERAN_MNIST = (0.1307,), (0.3081,)
SDP_CIFAR = (125.3 / 255, 123.0 / 255, 113.9 / 255), (63.0 / 255, 62.1 / 255, 66.7 / 255)


def network(
    channels: Sequence[int], units: Sequence[int], padding: int = 1, activation: type[nn.Module] = nn.ReLU
) -> nn.Sequential:
    """Strided 4 x 4 convolutions between these numbers of channels, then dense layers between these widths."""
    convs = [part for ends in pairwise(channels) for part in (nn.Conv2d(*ends, 4, 2, padding), activation())]
    dense = [part for ends in pairwise(units) for part in (nn.Linear(*ends), activation())]
    return nn.Sequential(*convs, nn.Flatten(), *dense[:-1])


def trained(
    model: nn.Module, file: Path, normalization: tuple[Sequence[float], Sequence[float]] | None = None
) -> nn.Module:
    state = torch.load(Path(os.environ["PUBLISHED_MODELS"]) / file, map_location="cpu", weights_only=True)
    state = state.get("state_dict", state)
    model.load_state_dict(state[0] if isinstance(state, list) else state)
    return (nn.Sequential(Normalize(*normalization), model) if normalization else model).eval()


def cifar10_cnn_a_adv() -> nn.Module:
    return trained(network((3, 16, 32), (2048, 100, 10)), CROWN / "sdp/cifar_cnn_a_adv.model", SDP_CIFAR)


def cifar10_conv_small_sigmoid() -> nn.Module:
    model = network((3, 16, 32), (1152, 100, 10), 0, nn.Sigmoid)
    return trained(model, CROWN / "non_relu/cifar_conv_small_sigmoid.pth", ERAN_CIFAR)


def cifar10_eran_conv_small() -> nn.Module:
    return trained(network((3, 16, 32), (1152, 100, 10), 0), CROWN / "eran/cifar_conv_small_pgd.pth", ERAN_CIFAR)


def cifar10_oval_base() -> nn.Module:
    return trained(network((3, 8, 16), (1024, 100, 10)), CROWN / "oval/cifar_base.pth", WONG)


def cifar10_wong_8px() -> nn.Module:
    return trained(network((3, 16, 32), (2048, 100, 10)), CONVEX / "models_scaled/cifar_small_8px.pth", WONG)


def fashion_wong_kolter() -> nn.Module:
    return trained(network((1, 16, 32), (1568, 100, 10)), CONVEX / "models/fashion_mnist.pth")


def mnist_cnn_a_adv() -> nn.Module:
    return trained(network((1, 16, 32), (1568, 100, 10)), CROWN / "sdp/mnist_cnn_a_adv.model")


def mnist_eran_6_100() -> nn.Module:
    return trained(network((), (784, 100, 100, 100, 100, 100, 10)), CROWN / "eran/mnist_6_100_nat.pth")


def mnist_eran_conv_small() -> nn.Module:
    return trained(network((1, 16, 32), (800, 100, 10), 0), CROWN / "eran/mnist_conv_small_nat.pth", ERAN_MNIST)


def mnist_wong_0_3() -> nn.Module:
    return trained(network((1, 16, 32), (1568, 100, 10)), CONVEX / "models_scaled/mnist_small_0_3.pth")


def cifar10_oval_deep() -> nn.Module:
    shapes = (3, 4, 2), (8, 3, 1), (8, 3, 1), (8, 4, 2)
    convs = [part for inputs, size, stride in shapes for part in (nn.Conv2d(inputs, 8, size, stride, 1), nn.ReLU())]
    return trained(nn.Sequential(*convs, *network((), (512, 100, 10))), CROWN / "oval/cifar_deep.pth", WONG)


def cifar10_marabou_large() -> nn.Module:
    return trained(network((3, 32, 64), (2304, 128, 64, 10), 0), CROWN / "marabou_cifar10/cifar_marabou_large.pth")


def mnist_eran_9_200() -> nn.Module:
    return trained(network((), (784, *[200] * 8, 10)), CROWN / "eran/mnist_9_200_nat.pth")


class Block(nn.Module):
    def __init__(self, inputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(inputs, 32, 3, stride, 1), nn.Conv2d(32, 32, 3, 1, 1)
        self.shortcut = nn.Sequential(*[nn.Conv2d(inputs, 32, 1, stride)] * (stride > 1))

    def forward(self, x: Tensor) -> Tensor:
        return (self.conv2(self.conv1(x).relu()) + self.shortcut(x)).relu()


class FourBlocks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, 2, 1)
        self.layer1, self.layer2 = (nn.Sequential(Block(inputs, 2), Block(32, 1)) for inputs in (16, 32))
        self.linear1, self.linear2 = nn.Linear(512, 100), nn.Linear(100, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.linear1(self.layer2(self.layer1(self.conv1(x).relu())).flatten(1)).relu())


def cifar10_resnet4b() -> nn.Module:
    return trained(FourBlocks(), CROWN / "cifar10_resnet/resnet4b.pth", RESNET_CIFAR)
