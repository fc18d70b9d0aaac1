"""What a plan would do, what of it is done, and how long the rest would take. Nothing is trained or stored."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from rvbench.attacks.ascent import expected_loss, input_gradient
from rvbench.attacks.gradients.safe_backward import gradient_errors
from rvbench.core.precision import true_float32
from rvbench.core.seeds import seeded
from rvbench.core.target import Ledger
from rvbench.defenses import recipes
from rvbench.evaluation.prepared import Conditions, PreparedModel, prepare
from rvbench.evaluation.runner import Grid
from rvbench.evaluation.scheduler import PendingModel
from rvbench.evaluation.shards import within_memory
from rvbench.models.named import NamedModel
from rvbench.records.schema import PlannedJob
from rvbench.records.store import Store


def plan_work(grids: Sequence[Grid], store: Store) -> list[PlannedJob]:
    """A record for each missing training and each cell. Seconds are of one worker, and None where unknown."""
    trainings: dict[Path, PlannedJob] = {}
    cells: list[PlannedJob] = []
    for grid in grids:
        with ExitStack() as stack:
            source = _stand_in(grid.source, grid, stack, trainings) if grid.source else None
            for named in grid.models:
                cells += _cells(grid, named, _stand_in(named, grid, stack, trainings), source, store)
    return [*trainings.values(), *cells]


def _stand_in(
    named: NamedModel | PendingModel, grid: Grid, stack: ExitStack, trainings: dict[Path, PlannedJob]
) -> PreparedModel | None:
    """The model or, for measuring, an untrained one. A detector has none before it is fitted."""
    if isinstance(named, PendingModel):
        recipe, device = named.recipe, grid.conditions.device
        if recipe.cached_path not in trainings:
            seconds = recipe.trainer(device).estimate_seconds() if isinstance(recipe, recipes.Recipe) else None
            trainings[recipe.cached_path] = planned_job("train", recipe.name, grid.conditions, 1, 0, seconds)
        if not isinstance(recipe, recipes.Recipe):
            return None
        with seeded("plan_work"):
            named = NamedModel(named.name, recipe.defense.build(recipe.task))
    return stack.enter_context(prepare(named, grid.conditions))


def _cells(
    grid: Grid,
    named: NamedModel | PendingModel,
    prepared: PreparedModel | None,
    source: PreparedModel | None,
    store: Store,
) -> Iterator[PlannedJob]:
    is_trained = isinstance(named, NamedModel) and not isinstance(grid.source, PendingModel)
    attacked, per_pass = source if grid.source else prepared, 0.0
    for attack in grid.attacks:
        slices = grid.conditions.shard_slices(attack.attack.shard_size)
        curve = grid.curve(prepared, attack, source, store) if prepared and is_trained else None
        for position, threat in enumerate(grid.radii):
            missing = curve[position].missing_slices() if curve else slices
            seconds = None if missing else 0.0
            if missing and prepared and attacked:
                per_pass = per_pass or within_memory(partial(_seconds_per_pass, attacked), attacked.target)
                standing = prepared.unattacked.selection if is_trained else np.ones(len(grid.conditions.images))
                counts = [int(np.count_nonzero(standing[rows])) for rows in missing if threat.eps]
                seconds = per_pass * sum(attack.attack.expected_shard_passes(attacked.target, n) for n in counts)
            record = planned_job(
                "evaluate", named.name, grid.conditions, len(slices), len(slices) - len(missing), seconds
            )
            yield record | {"attack": attack.name, "norm": threat.norm, "eps": threat.eps}


def planned_job(job: str, name: str, conditions: Conditions, jobs: int, done: int, seconds: float | None) -> PlannedJob:
    return {
        "job": job,
        "defense": name,
        **conditions.fields(),
        **conditions.goal.fields(),
        "attack": None,
        "norm": None,
        "eps": None,
        "jobs": jobs,
        "jobs_done": done,
        "estimated_seconds": seconds,
    }


def _seconds_per_pass(prepared: PreparedModel) -> float:
    """Of one image forwards and backwards. The first round warms up."""
    target = replace(prepared.target, ledger=Ledger())
    x, y = (tensor.to(prepared.conditions.device) for tensor in prepared.conditions.images[: target.batch_size])
    for _ in range(2):
        started = time.perf_counter()
        with seeded("plan_work"), true_float32(x.device), gradient_errors(ignored=target.gradient_fails):
            input_gradient(expected_loss(target, y), x)[0].sum().item()
    return (time.perf_counter() - started) / len(x)
