"""The steps of one stage: taken one operation at a time, or replayed where the stage and the device allow it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rvbench.core.graphs import Recorder
from rvbench.core.progress import say
from rvbench.defenses.training.replay import Logged, ReplayedStep, recordable
from rvbench.defenses.training.stage import Batch, Stage

if TYPE_CHECKING:
    from rvbench.defenses.training.trainer import Trainer

WARM_UP = 2  # ordinary steps before the recording, which make the optimiser's state and choose kernels


class Steps:
    """Call it with a step's rows and place. It returns the loss, under "loss", and what else the step logged."""

    def __init__(self, trainer: Trainer, stage: Stage, optimizer: torch.optim.Optimizer, record: Recorder | None):
        self.trainer, self.stage, self.optimizer = trainer, stage, optimizer
        self.replayed: ReplayedStep | None = None
        self._record, self._taken = record if stage.replayable else None, 0

    def __call__(self, rows: Tensor, epoch: int, step: int, *, hooks: bool = True) -> Logged:
        trainer, stage = self.trainer, self.stage
        if self._record and self._taken == WARM_UP:
            self.replayed = self._recorded(rows, self._record)
        self._taken += 1
        has_hooks = hooks and (stage.before_step or stage.after_step) and step + 1 == trainer.steps_of(stage)
        if self.replayed and not has_hooks:
            return self.replayed(rows, stage.optimizer_config.rate(trainer.progress(stage, epoch, step)))
        return self._step(trainer.batch(stage, rows, epoch, step), hooks=hooks)

    def _step(self, batch: Batch, *, hooks: bool) -> Logged:
        loss = self.trainer.step(self.stage, self.optimizer, batch, hooks=hooks)
        return {"loss": loss} | {name: value.detach() for name, value in batch.logged.items()}

    def _recorded(self, rows: Tensor, record: Recorder) -> ReplayedStep | None:
        def step(rows: Tensor, rate: Tensor) -> Logged:
            batch = replace(self.trainer.batch(self.stage, rows, 0, 0), lr=rate)  # type: ignore[arg-type]
            with recordable(self.optimizer):
                return self._step(batch, hooks=False)

        try:
            self.optimizer.zero_grad()
            return ReplayedStep(step, rows, record)
        except Exception as error:  # a real fault of the loss is raised again by the next step
            reason = str(error).strip().partition("\n")[0]
            say(f"Training without a CUDA graph, which is slower ({reason}).")
            return None
