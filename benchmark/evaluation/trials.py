"""Passes that try a way of giving images to a user's model, before a run settles on one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rvbench.core.devices import attempt
from rvbench.core.precision import true_float32
from rvbench.core.seeds import seeded
from rvbench.core.target import Target
from rvbench.evaluation.inspection import is_sigmoid
from rvbench.evaluation.shards import within_memory
from rvbench.models.named import NamedModel
from rvbench.models.sources import importing_from
from rvbench.models.state import in_evaluation


@dataclass
class Trials:
    device: torch.device
    batch_size: int

    @torch.no_grad()
    def scores(self, model: nn.Module, x: Tensor) -> Tensor | None:
        """On the CPU, or None if the model fails. If it does so in every way, the run itself will say why."""
        target = Target(model, batch_size=self.batch_size, writes_input=True)

        def passes() -> Tensor:
            with seeded("trial"):
                return torch.cat([target.guarded(x[rows].to(self.device))[0].cpu() for rows in target.batches(len(x))])

        scores = within_memory(lambda: attempt(passes), target)
        self.batch_size = target.batch_size
        return scores

    def answers(self, model: nn.Module, x: Tensor, classes: int | None = None) -> Tensor | None:
        """The likeliest of the first `classes` classes, or None if the model fails."""
        scores = self.scores(model, x)
        if scores is None or not scores.amax(1).isfinite().all():
            return None
        with torch.no_grad(), seeded("trial"):
            is_probability = is_sigmoid(Target(model), x[:4].to(self.device), scores)
        return (scores[:, 1] > 0.5).long() if is_probability else scores[:, :classes].argmax(1)


@contextmanager
def trials_of(named: NamedModel, device: torch.device, batch_size: int) -> Iterator[Trials]:
    with importing_from(named.folder), in_evaluation(named.model, device), true_float32(device):
        yield Trials(device, batch_size)
