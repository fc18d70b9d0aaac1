"""Runs the stages of a defense, with validation, checkpoints and resumption."""

import copy
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from rvbench.core.devices import has_fast_bfloat16
from rvbench.core.distributed import alone, averaged, from_first, processes, rank
from rvbench.core.errors import UserError
from rvbench.core.graphs import cuda_graph
from rvbench.core.precision import cudnn_planning
from rvbench.core.progress import progress_bar, say
from rvbench.core.seeds import seeded
from rvbench.defenses.base import Defense
from rvbench.defenses.networks.layers import Standardize, Task
from rvbench.defenses.networks.whitening import WhitenedEmbedding
from rvbench.defenses.training.averaging import WeightAverage
from rvbench.defenses.training.checkpoints import Checkpoints
from rvbench.defenses.training.collapse import collapsed_since
from rvbench.defenses.training.compilation import compiled_blocks
from rvbench.defenses.training.data import Split, augment, hold_out, mixed
from rvbench.defenses.training.held_out import HeldOut
from rvbench.defenses.training.parallel import divided, require_divisible
from rvbench.defenses.training.replay import own_stream
from rvbench.defenses.training.stage import Batch, Stage, TrainingContext
from rvbench.defenses.training.steps import WARM_UP, Steps
from rvbench.defenses.warm_start import WarmStart

# Parameters times the images of a stage, on CUDA. Less work would not repay the minute that compiling can take.
COMPILE_FROM = 5e12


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
        self.checkpoints = Checkpoints(folder / "checkpoint.pt")
        training, validation = hold_out(images, defense.validation_size)
        if defense.train_size:
            training = Split(training.x[: defense.train_size], training.y[: defense.train_size])
        self.context = TrainingContext(task, training.to(device), validation.to(device), folder)
        self.extra = images.extra.to(device) if images.extra else None
        self.on_epoch: Callable[[list[dict[str, Any]]], None] | None = None  # gets the history so far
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
        return self._go_on(from_first(self.checkpoints.read()), label)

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
        for index in range(self.position.stage, len(self.stages)):
            self._run_stage(self.stages[index], f"{label} {index + 1}/{len(self.stages)}", saved)
            self.position, saved = Position(stage=index + 1, history=self.position.history), {}
        self.model.zero_grad()
        return self.model.eval().requires_grad_(False)

    def estimate_seconds(self) -> float:
        """The time of a whole training, from a few steps of each stage. It spoils this trainer's weights."""
        total, per_image = 0.0, 0.0
        for stage in self.stages:
            # A stage with a set-up needs its predecessors' results, so it is priced like the one before it.
            if stage.setup is None:
                with self.stepping(stage, may_compile=False) as take, alone():
                    per_image = self.seconds_per_image(take)
            total += per_image * self._epoch_size() * stage.epochs
        return total / processes()

    def seconds_per_image(self, take: Steps, repeats: int = 1) -> float:
        """Once the steps are warm. It spoils this trainer's weights."""
        rows = self._first_rows(take.stage)
        with seeded("estimate"):
            for count in (1 + WARM_UP * (self.device.type == "cuda"), repeats):
                started = time.perf_counter()
                losses = [take(rows, 0, 0, hooks=False)["loss"] for _ in range(count)]
                losses[-1].item()
        return (time.perf_counter() - started) / repeats / len(rows)

    @contextmanager
    def stepping(self, stage: Stage, *, may_compile: bool = True) -> Iterator[Steps]:
        """Enter `stage`, with whatever makes its steps faster on this device."""
        optimizer = self.enter(stage)
        if self.device.type != "cuda" or processes() > 1:
            yield Steps(self, stage, optimizer, None)
            return
        compiled = self._compiled(stage) if may_compile else nullcontext()
        with own_stream(self.device), cudnn_planning(for_fixed_shapes=True), compiled:
            yield Steps(self, stage, optimizer, cuda_graph)

    def enter(self, stage: Stage) -> torch.optim.Optimizer:
        """Set modes and frozen parts for `stage`, and make its optimiser."""
        self.model.eval().requires_grad_(False)
        stage.trains.train().requires_grad_(True)
        return stage.optimizer_config.build(list(stage.trains.parameters()))

    def batch(self, stage: Stage, rows: Tensor, epoch: int, step: int) -> Batch:
        x, y = self.context.training[rows]
        if self.extra:
            x, y = mixed(x, y, self.extra, self.defense.extra_images()[1])
        x, progress = augment(x, self.defense.shift, self.defense.flip), self.progress(stage, epoch, step)
        return Batch(x, y, epoch, step, self.steps_of(stage), progress, stage.optimizer_config.rate(progress))

    def progress(self, stage: Stage, epoch: int, step: int) -> float:
        steps = self.steps_of(stage)
        return (epoch * steps + step + 0.5) / (stage.epochs * steps)

    def step(self, stage: Stage, optimizer: torch.optim.Optimizer, batch: Batch, *, hooks: bool = True) -> Tensor:
        for group in optimizer.param_groups:
            group["lr"] = batch.lr
        loss = self._loss(stage, batch)
        optimizer.zero_grad()
        loss.backward()
        if hooks and stage.before_step:
            stage.before_step(batch)
        if stage.optimizer_config.clip_norm:
            nn.utils.clip_grad_norm_(stage.trains.parameters(), stage.optimizer_config.clip_norm)
        optimizer.step()
        if hooks and stage.after_step:
            stage.after_step(batch)
        return loss.detach()

    def _compiled(self, stage: Stage) -> AbstractContextManager[bool]:
        if stage.epochs * self._epoch_size() * sum(each.numel() for each in self.model.parameters()) < COMPILE_FROM:
            return nullcontext(False)

        def trial() -> None:
            with seeded("trial"):
                self._loss(stage, self.batch(stage, self._first_rows(stage), 0, 0)).backward()

        return compiled_blocks(nn.ModuleList([self.model, stage.extras]), trial)

    def _first_rows(self, stage: Stage) -> Tensor:
        return torch.arange(len(self.context.training), device=self.device)[: stage.batch_size].chunk(processes())[0]

    def _loss(self, stage: Stage, batch: Batch) -> Tensor:
        # No cache of cast weights: one made under no_grad, inside an attack, would cut the gradient.
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._mixed_precision(), cache_enabled=False):
            return stage.loss(batch)

    def _run_stage(self, stage: Stage, label: str, saved: dict[str, Any]) -> None:
        position, steps = self.position, self.steps_of(stage)
        if stage.setup and not position.epoch:
            with seeded("setup", self.defense.train_seed, stage.name):
                stage.setup()
        average = WeightAverage(stage.trains, self.defense.average_decay, saved.get("average"))
        with (
            self.stepping(stage) as take,
            divided(stage) as in_all_processes,
            progress_bar(f"{label} {stage.name}", stage.epochs * steps, position.epoch * steps) as bar,
        ):
            take.stage = in_all_processes
            if saved:
                take.optimizer.load_state_dict(saved["optimizer"])
            while position.epoch < stage.epochs:
                with seeded("epoch", self.defense.train_seed, stage.name, position.epoch):
                    entry = self._run_epoch(take, average, bar)
                position.epoch += 1
                with average.in_place():
                    entry |= self._held_out_figures(stage)
                shared = {"processes": processes()} if processes() > 1 else {}
                position.history.append({"stage": stage.name, "epoch": position.epoch, **entry, **shared})
                if self.on_epoch:
                    self.on_epoch(position.history)
                self._require_no_collapse(stage)
                bar.set_postfix({name: entry[name] for name in ("loss", "validation") if name in entry}, refresh=False)
                if not rank() and (self.checkpoints.is_due or position.epoch == stage.epochs):
                    self.checkpoints.write(self._state(take.optimizer, average))
        average.swap()
        if position.best_weights:
            self.model.load_state_dict(position.best_weights)

    def _run_epoch(self, take: Steps, average: WeightAverage, bar: tqdm) -> dict[str, float]:
        """The means of the loss, and of each logged value over the steps that log it."""
        stage, epoch = take.stage, self.position.epoch
        order = self._order(stage).to(self.device)
        steps, total = self.steps_of(stage), torch.zeros((), device=self.device)
        logged: dict[str, list[Tensor]] = defaultdict(list)
        # All processes draw the same order, but each must draw its own augmentation, masks and random starts.
        with seeded("process", self.defense.train_seed, stage.name, epoch, rank()) if rank() else nullcontext():
            for step in range(steps):
                rows = order[step * stage.batch_size : (step + 1) * stage.batch_size].chunk(processes())[rank()]
                values = take(rows, epoch, step)
                average.update(epoch * steps + step + 1)
                total += values.pop("loss")
                for name, value in values.items():
                    logged[name].append(value)
                bar.update()
                if self.device.type == "cpu":  # elsewhere, reading a value would stall the queue of kernels
                    self._require_finite(stage, averaged(total))
        total = averaged(total)
        self._require_finite(stage, total + sum(weights.detach().sum() for weights in stage.trains.parameters()))
        means = {name: averaged(torch.stack(values).float().mean()).item() for name, values in logged.items()}
        return {"loss": total.item() / steps} | means

    def _held_out_figures(self, stage: Stage) -> dict[str, float]:
        """Those that are due after this epoch. The best weights so far are kept."""
        position, defense, figures = self.position, self.defense, dict[str, float]()
        held_out = HeldOut(self.context.validation, self.model, stage.trains)
        is_last = position.epoch == stage.epochs
        is_due = is_last or position.epoch % defense.validate_every == 0
        if (
            (validate := stage.validate)
            and is_due
            and (is_last or position.epoch > defense.validate_after * stage.epochs)
        ):
            figures |= from_first(held_out.means(lambda x, y: {"validation": validate(x, y)}))
            if stage.keep_best and figures["validation"] >= position.best_score:
                position.best_score = figures["validation"]
                position.best_weights = copy.deepcopy(self.model.state_dict())
        if is_due and defense.classifies and stage is self.stages[-1]:  # until then, its head may be untrained
            figures["constant"] = from_first(held_out.is_constant())
        if stage.report and is_last:
            figures |= from_first(held_out.means(stage.report))
        return figures

    def _require_finite(self, stage: Stage, value: Tensor) -> None:
        if not value.isfinite():
            kept = f"The last good checkpoint is {self.checkpoints.path}." if self.checkpoints.path.exists() else ""
            raise TrainingDiverged(
                f"The loss of stage {stage.name!r} turned non-finite in epoch {self.position.epoch + 1}, so training "
                f"stopped. Lower the learning rate with --set. {kept}".strip()
            )

    def _require_no_collapse(self, stage: Stage) -> None:
        if since := collapsed_since(stage, self.position.history, self.steps_of(stage)):
            raise TrainingDiverged(
                f"From epoch {since} to {self.position.epoch} of stage {stage.name!r}, the model gave one answer to "
                "all validation images, so training stopped. With --set, lower the learning rate, or in adversarial "
                "training let the radius rise slowly with eps_warmup=0.3."
            )

    def steps_of(self, stage: Stage) -> int:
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

    def _state(self, optimizer: torch.optim.Optimizer, average: WeightAverage) -> dict[str, Any]:
        return {
            "position": vars(self.position),
            "model": self.model.state_dict(),
            "extras": [stage.extras.state_dict() for stage in self.stages],
            "optimizer": optimizer.state_dict(),
            "average": average.tensors,
            "seconds": self.seconds,
        }
