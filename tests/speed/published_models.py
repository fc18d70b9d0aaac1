"""Networks of the evidence page, built from their authors' checkpoints.

python tests/speed/evidence.py --model tests/speed/published_models.py:cifar10_oval_base --dataset cifar10 --eps 2/255

The variable PUBLISHED_MODELS names a folder with clones of Verified-Intelligence/alpha-beta-CROWN and
locuslab/convex_adversarial.
"""

import os
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

from rvbench.models.normalization import Normalize

CROWN, CONVEX = Path("alpha-beta-CROWN/complete_verifier/models"), Path("convex_adversarial")
# The means and standard deviations that each group of models was trained with.
WONG = (0.485, 0.456, 0.406), (0.225, 0.225, 0.225)
ERAN_CIFAR = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)
ERAN_MNIST = (0.1307,), (0.3081,)
SDP_CIFAR = (125.3 / 255, 123.0 / 255, 113.9 / 255), (63.0 / 255, 62.1 / 255, 66.7 / 255)


def network(channels, units, padding=1, activation=nn.ReLU):
    """Strided 4 x 4 convolutions between these numbers of channels, then dense layers between these widths."""
    convs = [part for ends in pairwise(channels) for part in (nn.Conv2d(*ends, 4, 2, padding), activation())]
    dense = [part for ends in pairwise(units) for part in (nn.Linear(*ends), activation())]
    return nn.Sequential(*convs, nn.Flatten(), *dense[:-1])


def trained(model, file, normalization=None):
    state = torch.load(Path(os.environ["PUBLISHED_MODELS"]) / file, map_location="cpu", weights_only=True)
    state = state.get("state_dict", state)
    model.load_state_dict(state[0] if isinstance(state, list) else state)
    return (nn.Sequential(Normalize(*normalization), model) if normalization else model).eval()


def cifar10_cnn_a_adv():
    return trained(network((3, 16, 32), (2048, 100, 10)), CROWN / "sdp/cifar_cnn_a_adv.model", SDP_CIFAR)


def cifar10_conv_small_sigmoid():
    model = network((3, 16, 32), (1152, 100, 10), 0, nn.Sigmoid)
    return trained(model, CROWN / "non_relu/cifar_conv_small_sigmoid.pth", ERAN_CIFAR)


def cifar10_eran_conv_small():
    return trained(network((3, 16, 32), (1152, 100, 10), 0), CROWN / "eran/cifar_conv_small_pgd.pth", ERAN_CIFAR)


def cifar10_oval_base():
    return trained(network((3, 8, 16), (1024, 100, 10)), CROWN / "oval/cifar_base.pth", WONG)


def cifar10_wong_8px():
    return trained(network((3, 16, 32), (2048, 100, 10)), CONVEX / "models_scaled/cifar_small_8px.pth", WONG)


def fashion_wong_kolter():
    return trained(network((1, 16, 32), (1568, 100, 10)), CONVEX / "models/fashion_mnist.pth")


def mnist_cnn_a_adv():
    return trained(network((1, 16, 32), (1568, 100, 10)), CROWN / "sdp/mnist_cnn_a_adv.model")


def mnist_eran_6_100():
    return trained(network((), (784, 100, 100, 100, 100, 100, 10)), CROWN / "eran/mnist_6_100_nat.pth")


def mnist_eran_conv_small():
    return trained(network((1, 16, 32), (800, 100, 10), 0), CROWN / "eran/mnist_conv_small_nat.pth", ERAN_MNIST)


def mnist_wong_0_3():
    return trained(network((1, 16, 32), (1568, 100, 10)), CONVEX / "models_scaled/mnist_small_0_3.pth")
