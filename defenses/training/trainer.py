"""Runs the stages of a defense, with validation, checkpoints and resumption."""

import copy
import io
import math
import pickle
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from rvbench.core.devices import has_fast_bfloat16
from rvbench.core.distributed import alone, averaged, from_first, processes, rank
from rvbench.core.errors import UserError
from rvbench.core.files import atomic_write
from rvbench.core.model import eval_mode
from rvbench.core.progress import progress_bar, say
from rvbench.core.seeds import seeded
from rvbench.defenses.base import Defense
from rvbench.defenses.networks.layers import Standardize, Task
from rvbench.defenses.networks.whitening import WhitenedEmbedding
from rvbench.defenses.training.compilation import compiled_blocks
from rvbench.defenses.training.data import Split, augment, hold_out
from rvbench.defenses.training.parallel import divided, require_divisible
from rvbench.defenses.training.stage import Batch, Stage, TrainingContext
from rvbench.defenses.warm_start import WarmStart

CHECKPOINT_VERSION = 1

COMPILE_FROM = 5000  # steps of a stage on CUDA; a shorter one would not repay the minute that compiling can take


class TrainingDiverged(UserError):
    pass


@dataclass
class Position:
    """How far training has come. With the weights and the optimiser, this is a checkpoint."""

    stage: int = 0
    epoch: int = 0  # epochs finished in that stage
    best_score: float = -math.inf
    best_weights: dict[str, Tensor] | None = None
    history: list[dict[str, Any]] = field(default_factory=list)


class Trainer:
    def __init__(self, defense: Defense, task: Task, images: Split, folder: Path, device: torch.device) -> None:
        self.defense, self.device = defense, device
        self.checkpoint = folder / "checkpoint.pt"
        training, validation = hold_out(images, defense.validation_size)
        if defense.train_size:
            training = Split(training.x[: defense.train_size], training.y[: defense.train_size])
        self.context = TrainingContext(task, training.to(device), validation.to(device), folder)
        with seeded("weights", defense.train_seed):
            self.model = defense.build(task).to(device)
            self.stages = defense.stages(self.model, self.context)
        for module in (self.model, *(stage.extras.to(device) for stage in self.stages)):
            self._prepare(module)
        self.position = Position()
        self._started = time.perf_counter()

    @property
    def seconds(self) -> float:
        """The time that training has taken, including that before an interruption."""
        return time.perf_counter() - self._started

    def train(self, label: str = "training") -> nn.Module:
        """Under torchrun, the first process calls this and the others `follow`. It alone keeps checkpoints."""
        return self._go_on(from_first(self._read_checkpoint()), label)

    def follow(self) -> None:
        """Take part in the first process's `train`, if it calls that before it sends `from_first(None)`."""
        while (saved := from_first(None)) is not None:
            self._go_on(saved, "training")

    def _go_on(self, saved: dict[str, Any], label: str) -> nn.Module:
        for stage in self.stages:
            require_divisible(stage, len(self.context.training))
        self._started = time.perf_counter() - saved.get("seconds", 0.0)
        if saved:
            self.position = Position(**saved["position"])
            self.model.load_state_dict(saved["model"])
            for stage, extras in zip(self.stages, saved["extras"], strict=True):
                stage.extras.load_state_dict(extras)
            say(f"Resuming {label} after epoch {self.position.epoch} of {self.stages[self.position.stage].name}.")
        elif isinstance(self.defense, WarmStart) and not self.position.stage:
            self.defense.load_pretrained(self.model)
        optimizer_state = saved.get("optimizer")
        for index in range(self.position.stage, len(self.stages)):
            self._run_stage(self.stages[index], f"{label} {index + 1}/{len(self.stages)}", optimizer_state)
            self.position, optimizer_state = Position(stage=index + 1, history=self.position.history), None
        self.model.zero_grad()
        return self.model.eval().requires_grad_(False)

    def estimate_seconds(self) -> float:
        """The time of a whole training, from two steps of each stage. It spoils this trainer's weights."""
        total, per_image = 0.0, 0.0
        for stage in self.stages:
            # A stage with a set-up needs its predecessors' results, so it is priced like the one before it.
            if stage.setup is None:
                optimizer = self.enter(stage)
                for step in range(2):
                    started = time.perf_counter()
                    with seeded("estimate"):
                        batch = self._first_batch(stage, step)
                        with alone():
                            self.step(stage, optimizer, batch, hooks=False).item()
                    per_image = (time.perf_counter() - started) / len(batch.y)
            total += per_image * self._epoch_size() * stage.epochs
        return total / processes()

    def enter(self, stage: Stage) -> torch.optim.Optimizer:
        """Set modes and frozen parts for `stage`, and make its optimiser."""
        self.model.eval().requires_grad_(False)
        stage.trains.train().requires_grad_(True)
        return stage.descent.build(list(stage.trains.parameters()))

    def batch(self, stage: Stage, rows: Tensor, epoch: int, step: int) -> Batch:
        x, y = self.context.training[rows]
        steps = self._steps(stage)
        progress = (epoch * steps + step + 0.5) / (stage.epochs * steps)
        x = augment(x, self.defense.shift, self.defense.flip)
        return Batch(x, y, epoch, step, steps, progress, stage.descent.rate(progress))

    def step(self, stage: Stage, optimizer: torch.optim.Optimizer, batch: Batch, *, hooks: bool = True) -> Tensor:
        for group in optimizer.param_groups:
            group["lr"] = batch.lr
        loss = self._loss(stage, batch)
        optimizer.zero_grad()
        loss.backward()
        if hooks and stage.before_step:
            stage.before_step(batch)
        if stage.descent.clip_norm:
            nn.utils.clip_grad_norm_(stage.trains.parameters(), stage.descent.clip_norm)
        optimizer.step()
        if hooks and stage.after_step:
            stage.after_step(batch)
        return loss.detach()

    def compiled(self, stage: Stage) -> AbstractContextManager[bool]:
        """Compilation for an entered stage, where it pays: on CUDA, in one process and for many steps."""
        if self.device.type != "cuda" or processes() > 1 or stage.epochs * self._steps(stage) < COMPILE_FROM:
            return nullcontext(False)

        def trial() -> None:
            with seeded("trial"):
                self._loss(stage, self._first_batch(stage, 0)).backward()

        return compiled_blocks(nn.ModuleList([self.model, stage.extras]), trial)

    def _first_batch(self, stage: Stage, step: int) -> Batch:
        rows = torch.arange(len(self.context.training))[: stage.batch_size]
        return self.batch(stage, rows.chunk(processes())[0], 0, step)

    def _loss(self, stage: Stage, batch: Batch) -> Tensor:
        # No cache of cast weights: one made under no_grad, inside an attack, would cut the gradient.
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._mixed_precision(), cache_enabled=False):
            return stage.loss(batch)

    def _run_stage(self, stage: Stage, label: str, optimizer_state: dict[str, Any] | None) -> None:
        position = self.position
        if stage.setup and not position.epoch:
            with seeded("setup", self.defense.train_seed, stage.name):
                stage.setup()
        optimizer = self.enter(stage)
        if optimizer_state:
            optimizer.load_state_dict(optimizer_state)
        steps = self._steps(stage)
        with (
            self.compiled(stage),
            divided(stage) as stage,
            progress_bar(f"{label} {stage.name}", stage.epochs * steps, position.epoch * steps) as bar,
        ):
            while position.epoch < stage.epochs:
                with seeded("epoch", self.defense.train_seed, stage.name, position.epoch):
                    entry = self._run_epoch(stage, optimizer, bar)
                position.epoch += 1
                if stage.validate and self._is_validated(position.epoch, stage.epochs):
                    entry["validation"] = from_first(self._validate(stage))
                    if stage.keep_best and entry["validation"] >= position.best_score:
                        position.best_score = entry["validation"]
                        position.best_weights = copy.deepcopy(self.model.state_dict())
                if stage.report and position.epoch == stage.epochs:
                    entry |= from_first(self._held_out_means(stage, stage.report))
                shared = {"processes": processes()} if processes() > 1 else {}
                position.history.append({"stage": stage.name, "epoch": position.epoch, **entry, **shared})
                bar.set_postfix({name: entry[name] for name in ("loss", "validation") if name in entry}, refresh=False)
                if not rank():
                    self._write_checkpoint(optimizer)
        if position.best_weights:
            self.model.load_state_dict(position.best_weights)

    def _run_epoch(self, stage: Stage, optimizer: torch.optim.Optimizer, bar: tqdm) -> dict[str, float]:
        """The means of the loss, and of each logged value over the steps that log it."""
        order = self._order(stage).to(self.device)
        steps, total = self._steps(stage), torch.zeros((), device=self.device)
        logged: dict[str, list[Tensor]] = defaultdict(list)
        # All processes draw the same order, but each must draw its own augmentation, masks and random starts.
        key = self.defense.train_seed, stage.name, self.position.epoch, rank()
        with seeded("process", *key) if rank() else nullcontext():
            for step in range(steps):
                rows = order[step * stage.batch_size : (step + 1) * stage.batch_size].chunk(processes())[rank()]
                batch = self.batch(stage, rows, self.position.epoch, step)
                total += self.step(stage, optimizer, batch)
                for name, value in batch.logged.items():
                    logged[name].append(value.detach())
                bar.update()
                if self.device.type == "cpu":  # elsewhere, reading a value would stall the queue of kernels
                    self._require_finite(stage, averaged(total))
        total = averaged(total)
        self._require_finite(stage, total + sum(weights.detach().sum() for weights in stage.trains.parameters()))
        means = {name: averaged(torch.stack(values).float().mean()).item() for name, values in logged.items()}
        return {"loss": total.item() / steps} | means

    def _require_finite(self, stage: Stage, value: Tensor) -> None:
        if not value.isfinite():
            kept = f"The last good checkpoint is {self.checkpoint}." if self.checkpoint.exists() else ""
            raise TrainingDiverged(
                f"The loss of stage {stage.name!r} turned non-finite in epoch {self.position.epoch + 1}, so training "
                f"stopped. Lower the learning rate with --set. {kept}".strip()
            )

    def _is_validated(self, epoch: int, epochs: int) -> bool:
        is_due = epoch % self.defense.validate_every == 0 and epoch > self.defense.validate_after * epochs
        return is_due or epoch == epochs

    def _validate(self, stage: Stage) -> float:
        validate = stage.validate
        assert validate
        return self._held_out_means(stage, lambda x, y: {"score": validate(x, y)})["score"]

    def _held_out_means(self, stage: Stage, measure: Callable[[Tensor, Tensor], dict[str, Tensor]]) -> dict[str, float]:
        images = self.context.validation
        with seeded("validation"), eval_mode(self.model), eval_mode(stage.trains), torch.no_grad():
            parts = [measure(*images[start : start + 250]) for start in range(0, len(images), 250)]
        return {name: torch.cat([part[name] for part in parts]).float().mean().item() for name in parts[0]}

    def _steps(self, stage: Stage) -> int:
        """Whole batches only: a last batch of one image would break batch norm and contrastive losses."""
        return max(1, self._epoch_size() // stage.batch_size)

    def _epoch_size(self) -> int:
        images = len(self.context.training)
        return min(self.defense.epoch_size or images, images) if isinstance(self.defense, WarmStart) else images

    def _order(self, stage: Stage) -> Tensor:
        """The images of this epoch. Short epochs take turns through the training set before any image is repeated."""
        images, size = len(self.context.training), max(self._epoch_size(), stage.batch_size)
        if size >= images:
            return torch.randperm(images)
        round_, turn = divmod(self.position.epoch, images // size)
        with seeded("order", self.defense.train_seed, stage.name, round_):
            return torch.randperm(images)[turn * size :]

    def _mixed_precision(self) -> bool:
        if self.defense.precision != "auto":
            return self.defense.precision == "bfloat16"
        return has_fast_bfloat16(self.device) and (self.device.type == "cuda" or self.defense.gains_from_cpu_bfloat16())

    def _prepare(self, module: nn.Module) -> None:
        sample, _ = self.context.training[:2000]
        for layer in module.modules():
            if isinstance(layer, Standardize):
                layer.mean.copy_(sample.mean((0, 2, 3)).view_as(layer.mean))
                layer.std.copy_(sample.std((0, 2, 3)).clamp_min(1e-2).view_as(layer.std))
            elif isinstance(layer, WhitenedEmbedding):
                layer.fit(sample)
            elif isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)

    def _write_checkpoint(self, optimizer: torch.optim.Optimizer) -> None:
        state = {
            "version": CHECKPOINT_VERSION,
            "position": vars(self.position),
            "model": self.model.state_dict(),
            "extras": [stage.extras.state_dict() for stage in self.stages],
            "optimizer": optimizer.state_dict(),
            "seconds": self.seconds,
        }
        contents = io.BytesIO()  # writing straight to a full disk, torch.save would hide the cause
        torch.save(state, contents)
        with atomic_write(self.checkpoint) as file:
            file.write(contents.getbuffer())

    def _read_checkpoint(self) -> dict[str, Any]:
        if not self.checkpoint.exists():
            return {}
        try:
            saved = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
            version = saved["version"]
        except (RuntimeError, OSError, EOFError, KeyError, IndexError, TypeError, pickle.UnpicklingError):
            say(f"{self.checkpoint} is truncated or not a checkpoint of rvbench; training starts again.")
            return {}
        if version > CHECKPOINT_VERSION:
            raise UserError(f"{self.checkpoint} was written by a newer rvbench. Upgrade, or delete it to start again.")
        return saved
