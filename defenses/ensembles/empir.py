"""Ensembles of mixed precision."""

import math
from itertools import cycle, islice
from typing import ClassVar, Literal

from torch import Tensor, nn
from torch.nn import functional

from rvbench.core.errors import UserError
from rvbench.core.method import Profiles
from rvbench.core.model import Ensemble, log_mean_probability
from rvbench.defenses.base import LossDefense, defenses
from rvbench.defenses.ensembles.vanilla import EnsembleDefense, classification_loss
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.optimizers import OptimizerName, ScheduleName
from rvbench.defenses.training.stage import Batch

LOW_PRECISIONS = ((4, 2), (2, 2))  # bits of weights and of activations
WIDTHS = {"empir": 32, "empir_mini": 16}


def quantize(values: Tensor, bits: int) -> Tensor:
    """The nearest of 2**bits levels in [0, 1], with the identity as its gradient."""
    fixed, steps = values.detach(), 2**bits - 1
    return (fixed * steps).round() / steps + (values - fixed)


def quantize_weights(weights: Tensor, bits: int) -> Tensor:
    """To 2**bits levels in [-1, 1], as in DoReFa-Net (Zhou et al., 2016)."""
    squashed = weights.tanh()
    return 2 * quantize(squashed / (2 * squashed.abs().max()) + 0.5, bits) - 1


class Convolution(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, bits: tuple[int, int] | None) -> None:
        super().__init__(inputs, outputs, 5, padding=2, bias=False)
        nn.init.kaiming_normal_(self.weight, nonlinearity="linear")
        self.bits = bits

    def forward(self, x: Tensor) -> Tensor:
        if self.bits is None:
            return super().forward(x)
        weight_bits, activation_bits = self.bits
        inputs = quantize(x.clamp(0, 1), activation_bits)
        return functional.conv2d(inputs, quantize_weights(self.weight, weight_bits), padding=self.padding)


def small_network(task: Task, width: int, bits: tuple[int, int] | None) -> nn.Module:
    """The authors' network for CIFAR-10. It takes the image unnormalised, because that too is quantised."""
    rows, columns = (task.height - 7) // 8, (task.width - 7) // 8  # after three poolings
    if min(rows, columns) < 1:
        raise UserError(
            f"EMPIR's network needs images of at least 15 x 15 pixels, not {task.height} x {task.width}. Enlarge them."
        )
    return nn.Sequential(
        *(Convolution(task.channels, width, bits), nn.MaxPool2d(3, 2), nn.ReLU()),
        *(Convolution(width, width, bits), nn.ReLU(), nn.AvgPool2d(3, 2)),
        *(Convolution(width, 2 * width, bits), nn.ReLU(), nn.AvgPool2d(3, 2)),
        nn.Flatten(),
        nn.Linear(2 * width * rows * columns, 64, bias=False),
        nn.Linear(64, task.classes, bias=False),
    )


class VotingEnsemble(Ensemble):
    """Predicts the class with most votes. Among tied classes the earliest member decides."""

    def combine(self, member_logits: Tensor) -> Tensor:
        """The log of the mean probability, so that every member has a gradient, plus a bonus for the elected class."""
        members, _, classes = member_logits.shape
        votes = member_logits.argmax(2)
        support = (votes[:, None] == votes).sum(1)
        elected = votes.gather(0, support.argmax(0, keepdim=True))[0]
        # One vote means a mean probability of at least 1 / (members * classes), so this bonus always wins.
        bonus = math.log(2 * members * classes)
        return log_mean_probability(member_logits) + bonus * functional.one_hot(elected, classes)

    def surrogate(self, x: Tensor) -> Tensor:
        """The mean probability of all members, without the vote's jumps (Tramèr et al., 2020)."""
        return log_mean_probability(self.member_logits(x))


@defenses.register("empir")
class EMPIR(EnsembleDefense):
    """A majority vote of one full-precision network and quantised ones."""

    citation = "Sen, Ravindran and Raghunathan, ICLR 2020"

    arch: Literal["empir", "empir_mini"] = "empir"
    epochs: int = 100
    optimizer: OptimizerName = "adam"
    lr: float = 1e-3
    weight_decay: float = 0.0
    schedule: ScheduleName = "constant"
    shift: int = 0
    flip: bool = False

    profiles: ClassVar[Profiles] = {
        "quick": {**LossDefense.profiles["quick"], "arch": "empir_mini", "lr": 3e-3},
        "small": {**LossDefense.profiles["small"], "arch": "empir_mini", "lr": 3e-3, "epochs": 10},
    }

    def build(self, task: Task) -> nn.Module:
        precisions = [None, *islice(cycle(LOW_PRECISIONS), self.members - 1)]
        return VotingEnsemble(small_network(task, WIDTHS[self.arch], bits) for bits in precisions)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        assert isinstance(model, Ensemble)
        return self.members * classification_loss(model.member_logits(batch.x), batch.y)
