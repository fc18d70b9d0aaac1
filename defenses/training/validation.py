"""Scores for choosing an epoch. They see validation images only."""

from collections.abc import Callable

from torch import Tensor, nn

from rvbench.attacks.base import Attack
from rvbench.core.target import Target
from rvbench.core.threat import Threat


def accuracy(model: nn.Module) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, y: model(x).argmax(1) == y


def accuracy_under(attack: Attack, threat: Threat, model: nn.Module) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, y: model(attack(Target(model), x, y, threat)).argmax(1) == y
