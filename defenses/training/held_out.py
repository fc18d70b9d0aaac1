"""Measurements on the validation images, which leave training's modes and random numbers as they were."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rvbench.core.model import as_logits, eval_mode
from rvbench.core.seeds import seeded
from rvbench.core.uncompiled import uncompiled
from rvbench.defenses.training.data import Split

_BATCH = 250


@dataclass(frozen=True)
class HeldOut:
    images: Split
    model: nn.Module
    trains: nn.Module  # the part of the model, or the extra module, that is in training mode

    def means(self, measure: Callable[[Tensor, Tensor], dict[str, Tensor]]) -> dict[str, float]:
        with self._evaluating():
            parts = [measure(*self.images[start : start + _BATCH]) for start in range(0, len(self.images), _BATCH)]
        return {name: torch.cat([part[name] for part in parts]).float().mean().item() for name in parts[0]}

    def is_constant(self) -> bool:
        """Whether the model gives nearly all images one answer, although their labels vary."""
        x, y = self.images[:_BATCH]
        with self._evaluating():
            answers = as_logits(self.model(x), len(x)).argmax(1)
        return _commonest_share(answers) >= 0.99 and _commonest_share(y) < 0.9

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        with (
            seeded("validation"),
            eval_mode(self.model),
            eval_mode(self.trains),
            torch.no_grad(),
            uncompiled(self.model),  # these few passes would each be compiled anew, for their mode, type and shape
        ):
            yield


def _commonest_share(classes: Tensor) -> float:
    return classes.bincount().max().item() / len(classes)
