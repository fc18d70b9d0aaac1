"""Measures other than an attack's figure. Each gives one value an image, and is sharded and stored like a cell."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from rvbench.attacks.gradients.safe_backward import gradient_errors
from rvbench.core.keys import digest
from rvbench.core.precision import true_float32
from rvbench.core.seeds import seeded
from rvbench.core.target import Ledger, Target
from rvbench.data.images import Images
from rvbench.evaluation.adaptation import unchanged_weights
from rvbench.evaluation.cells import JUDGE_VERSION
from rvbench.evaluation.failures import Failure
from rvbench.evaluation.freshness import made_with, read_fresh
from rvbench.evaluation.prepared import Conditions, PreparedModel
from rvbench.evaluation.scheduler import PendingModel, Scheduler
from rvbench.evaluation.shards import within_memory
from rvbench.execution.pool import Job
from rvbench.execution.workers import Workers
from rvbench.models.named import NamedModel
from rvbench.records.schema import Json
from rvbench.records.store import Store
from rvbench.records.summaries import remark, total_effort


class Measure:
    kind: ClassVar[str]  # the folder of the store
    version: ClassVar[int] = 1  # raise it when the values may change
    shard_size: ClassVar[int] = 256
    expected_passes: ClassVar[int] = 1  # for each image

    def settings(self) -> Json:
        """Fields of the record that tell this measure from others of its kind."""
        raise NotImplementedError

    def values(self, target: Target, x: Tensor, y: Tensor, *, is_first: bool) -> list[Any]:
        """One JSON value for each image of a shard."""
        raise NotImplementedError

    def figures(self, values: list[Any], prepared: PreparedModel) -> Json:
        """The fields of the record that follow from the values of all images."""
        raise NotImplementedError


@dataclass(frozen=True)
class Work:
    measure: Measure
    target: Target
    images: Images
    seed: int
    start: int
    device: torch.device


def run_work(work: Work, on_pass: Callable[[int], object] | None = None) -> Json:
    def once() -> Json:
        started, target = time.perf_counter(), replace(work.target, ledger=Ledger(on_pass=on_pass))
        x, y = (tensor.to(work.device) for tensor in work.images[:])
        with (
            seeded(work.measure.kind, work.seed, work.start),
            true_float32(work.device),
            gradient_errors(ignored=target.gradient_fails),
            unchanged_weights(target),
        ):
            values = work.measure.values(target, x, y, is_first=not work.start)
        return {
            "values": values,
            "forward_passes": target.ledger.forward,
            "backward_passes": target.ledger.backward,
            "seconds": time.perf_counter() - started,
            "warnings": list(map(remark, target.ledger.warnings.values())),
            "notes": [],
            **made_with(),
        }

    return within_memory(once, work.target)


@dataclass
class Measurement:
    """One measure of one model on one set of images. It has a `record` once the scheduler has run, unless it failed."""

    prepared: PreparedModel
    measure: Measure
    images: Images
    store: Store
    failures: list[Failure]
    record: Json | None = None
    _shards: dict[int, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return ", ".join([self.prepared.named.name, *map(str, self.measure.settings().values())])

    @cached_property
    def key(self) -> str:
        measure, model = self.measure, self.prepared.identity(self.store).key
        work = measure.kind, measure.version, measure.settings()
        return digest(JUDGE_VERSION, model, self.images.digest, work, self.prepared.conditions.seed)

    @cached_property
    def _slices(self) -> list[slice]:
        return list(self.images.slices(self.measure.shard_size))

    def add_to(self, scheduler: Scheduler) -> None:
        if stored := read_fresh(self.store, self.measure.kind, self.key, str(self)):
            self._answer_with(stored, cached=True)
            return
        conditions = self.prepared.conditions
        for index, rows in enumerate(self._slices):
            if shard := read_fresh(self.store, "shards", digest(self.key, index)):
                self._add(index, shard)
                continue
            images = self.images.subset(torch.arange(rows.start, rows.stop))
            job = Job(
                function=run_work,
                work=Work(self.measure, self.prepared.target, images, conditions.seed, rows.start, conditions.device),
                reused=("target",),
                keep=partial(self._keep, index),
                then=partial(self._add, index),
                failed=self._fail,
            )
            scheduler.submit(str(self), self.measure.expected_passes * len(images), job)

    def _keep(self, index: int, shard: Json) -> None:
        self.prepared.identity(self.store).keep(self.store)
        self.store.write("shards", digest(self.key, index), shard)

    def _fail(self, error: Exception) -> None:
        """Every shard and radius of a model that is refused fails for the same reason, which is said once."""
        failure = Failure(self.prepared.named.name, error)
        if str(failure) not in map(str, self.failures):
            self.failures.append(failure)

    def _add(self, index: int, shard: Json) -> None:
        self._shards[index] = shard
        if len(self._shards) < len(self._slices):
            return
        shards = [shard for _, shard in sorted(self._shards.items())]
        figures = self.measure.figures([value for shard in shards for value in shard["values"]], self.prepared)
        record = {**self.prepared.names(), **self.measure.settings(), **figures, **total_effort(shards)}
        record["provenance"] = self.prepared.provenance(self.store) | {"data_sha256": self.images.digest}
        self.store.write(self.measure.kind, self.key, record)
        self._answer_with(record, cached=False)

    def _answer_with(self, stored: Json, cached: bool) -> None:
        """The model's name and its own warnings depend on how it was given, so they are not taken from the store."""
        warnings = [*map(remark, self.prepared.warnings()), *stored["warnings"]]
        self.record = {**stored, **self.prepared.names(), "warnings": warnings, "cached": cached}


Subject = tuple[NamedModel | PendingModel, Conditions]
Plan = Callable[[Conditions], Sequence[tuple[Measure, Images]]]


def run_measures(
    subjects: Sequence[Subject], plan: Plan, store: Store, workers: Workers
) -> tuple[list[list[Json]], list[Failure]]:
    """The records of each model. A model of which any part failed has none, so that no mean leaves a part out."""
    groups: list[list[Measurement]] = [[] for _ in subjects]
    failures: list[Failure] = []
    with Scheduler(store, workers) as scheduler:

        def start(group: list[Measurement], conditions: Conditions, named: NamedModel) -> None:
            prepared = scheduler.enter(named, conditions)
            group += [Measurement(prepared, measure, images, store, failures) for measure, images in plan(conditions)]
            for measurement in group:
                measurement.add_to(scheduler)

        for group, (named, conditions) in zip(groups, subjects, strict=True):
            scheduler.once_trained(named, conditions.device, partial(start, group, conditions), failures)
        scheduler.run()
    finished = [group for group in groups if group and all(each.record for each in group)]
    return [[each.record for each in group if each.record] for group in finished], failures
