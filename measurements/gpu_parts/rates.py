"""Training beside a plain loop, on noise.

The plain loop has the same network and loss under bfloat16 autocast, with torch's default optimiser. Its batch is on
the device already and is not augmented, and it never reads the loss.
"""

import time
from pathlib import Path
from typing import Any

import torch

from gpu_parts.job import Job
from rvbench.defenses import defenses
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.stage import Batch, Stage
from rvbench.defenses.training.trainer import Trainer

TASKS = {"cifar10": (Task(3, 32, 32, 10), 50_000), "fashion": (Task(1, 28, 28, 10), 60_000)}
CASES = ("acn", "fashion"), ("vanilla", "fashion"), ("fat", "cifar10"), ("mae_ens", "cifar10"), ("acn", "cifar10")


def rates(job: Job) -> None:
    for name, family in CASES:
        trainer = trainer_on_noise(job, name, family)
        for stage in trainer.stages:
            if (label := f"{name} on {family}, {stage.name}") not in job.notes and job.seconds_left > 0:
                job.note(**{label: stage_rate(job, trainer, stage)})


def trainer_on_noise(job: Job, name: str, family: str) -> Trainer:
    task, count = TASKS[family]
    count = 100 if job.is_toy else count
    x = torch.randint(256, (count, task.channels, task.height, task.width), dtype=torch.uint8)
    defense = defenses[name].create(job.profile, family)
    return Trainer(defense, task, Split(x, torch.arange(count) % 10), Path("unused"), job.device)


def stage_rate(job: Job, trainer: Trainer, stage: Stage) -> dict[str, Any]:
    plain = _plain_seconds(trainer, stage, 1 if job.is_toy else 8)
    with trainer.stepping(stage) as take:
        ours = trainer.seconds_per_image(take, 1 if job.is_toy else max(8, round(1 / plain))) * stage.batch_size
    times = {"plain_ms": round(1000 * plain, 2), "rvbench_ms": round(1000 * ours, 2)}
    return {"batch_size": stage.batch_size, "replayed": bool(take.replayed), **times}


def _plain_seconds(trainer: Trainer, stage: Stage, repeats: int) -> float:
    optimizer = type(trainer.enter(stage))(stage.trains.parameters(), lr=1e-4)  # type: ignore[call-arg]
    x, y = trainer.context.training[: stage.batch_size]
    for count in (3, repeats):
        started = time.perf_counter()
        for _ in range(count):
            with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda, cache_enabled=False):
                loss = stage.loss(Batch(x, y, 0, 0, 1, 0.5, 1e-4))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()
    return (time.perf_counter() - started) / repeats
