"""One stored record: looked up by its key, or else computed in shards, each of which is stored as it ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar

from rvbench.core.keys import digest
from rvbench.evaluation.engine.loop import Engine
from rvbench.evaluation.engine.models import Subject, planned
from rvbench.evaluation.engine.task import Job, Steps, Task
from rvbench.evaluation.freshness import made_with, read_fresh
from rvbench.evaluation.prepared import Conditions
from rvbench.evaluation.shards import Shard, ShardResult, part_of
from rvbench.records.schema import Json
from rvbench.records.store import Store

JUDGE_VERSION = 2  # raise it when the judge, the sharding or the seeding changes

_PLANNED = ("dataset", "profile", "n", "seed", "attack", "norm", "eps", "target", "eight_bit", "queries", "own_model")


@dataclass(eq=False, kw_only=True)
class Measurement(Task):
    """A subclass says what a shard computes, and how the shards make a record. It has a `record` unless it failed."""

    job: ClassVar[str] = "evaluate"  # what a dry run calls it

    kind: str = field(init=False)  # the folder of the store
    shard_size: int = field(init=False)
    # Every model that the result depends on. The first has the conditions, and the last takes the passes.
    subjects: Sequence[Subject] = field(init=False)
    label: str = ""  # of the model in messages and in a dry run, where its name does not say enough
    is_stored: bool = True
    followers: int = 0  # how many like it wait for it; the progress bar counts them in
    record: Any = field(default=None, init=False)
    store: Store = field(init=False)
    stored: Any = field(default=None, init=False)  # what the store had under the key
    _new: Json | None = field(default=None, init=False)

    def key_parts(self, models: list[str]) -> Sequence[Any]:
        """Everything that could change the result, given the key of each subject."""
        raise NotImplementedError

    def names(self) -> Json:
        """The fields that say what was measured. They depend on how it was asked for, so the store's do not count."""
        raise NotImplementedError

    def shard(self, index: int) -> Shard:
        raise NotImplementedError

    def passes(self, index: int) -> int:
        """Roughly how many the shard takes if every image resists."""
        raise NotImplementedError

    def join(self, results: list[ShardResult]) -> Json:
        """The other fields of the record."""
        raise NotImplementedError

    def provenance(self) -> Json:
        return self.subjects[0].prepared.provenance(self.store)

    def before_key(self) -> Steps:
        yield self.subjects

    def inputs(self) -> Sequence[Task]:
        """What the shards need, which is computed only if the store has no answer."""
        return ()

    def can_answer(self) -> bool:
        return self.stored is not None

    def answer(self, stored: Json) -> Json:
        return {**self.names(), **stored, **self.names()}

    @property
    def conditions(self) -> Conditions:
        return self.subjects[0].conditions

    @cached_property
    def key(self) -> str:
        return digest(*self.key_parts([each.prepared.identity(self.store).key for each in self.subjects]))

    @cached_property
    def slices(self) -> list[slice]:
        """The images of each shard."""
        return self.cut_images()

    def cut_images(self) -> list[slice]:
        """No batch is cut in two where a model uses its statistics."""
        slices = self.conditions.shard_slices(self.shard_size)
        companies = [each.prepared.target.company for each in self.subjects]
        batch = max(1 if company is None else len(company) for company in companies)
        size, n = math.ceil(slices[0].stop / batch) * batch, slices[-1].stop
        return [slice(start, min(start + size, n)) for start in range(0, n, size)]

    def count(self, index: int) -> int:
        return self.slices[index].stop - self.slices[index].start

    def part(self, index: int) -> Json:
        """The fields that every shard has."""
        under, rows = self.conditions, self.slices[index]
        return {"images": part_of(under.images, rows), "device": under.device, "seed": under.seed, "start": rows.start}

    def steps(self, engine: Engine) -> Steps:
        yield from self.before_key()
        is_untrained = any(each.model.is_stand_in for each in self.subjects)
        self.store = engine.store if self.is_stored and not is_untrained else Store(None)
        if self.store.folder:
            self.stored = read_fresh(self.store, self.kind, self.key, "" if engine.is_dry else str(self))
        if self.can_answer():
            if engine.is_dry:
                self._plan(engine, [])
            else:
                self.record = {**self.answer(self.stored), "cached": True}
            return
        yield self.inputs()
        results = {index: self.read_shard(index) if self.store.folder else None for index in range(len(self.slices))}
        missing = [index for index, result in results.items() if result is None]
        if engine.is_dry:
            self._plan(engine, missing)
            return
        jobs = {index: self._job(index) for index in missing}
        later = self.followers * sum(job.passes for job in jobs.values())
        engine.progress.total += later
        try:
            yield jobs.values()
        finally:
            engine.progress.total -= later
        shards = [result or jobs[index].result for index, result in results.items()]
        self._new = {**self.names(), **self.join(shards)}
        if self.store.folder:
            origin = self.provenance()
            # Shards may have run on other machines, or before an interruption.
            machines = {origin["hardware"], *filter(None, (shard.record.get("hardware") for shard in shards))}
            self._new["provenance"] = origin | {"hardware": "; ".join(sorted(machines))}
        self.record = {**self.answer(self._new), "cached": not jobs}

    def keep(self) -> None:
        if self._new and self.store.folder:
            self.store.write(self.kind, self.key, self._new)

    def shard_key(self, index: int) -> str:
        """Another device may cut the images elsewhere."""
        usual = next(self.conditions.images.slices(self.shard_size))
        return digest(self.key, index, *([] if self.slices[0] == usual else [self.slices[0].stop]))

    def read_shard(self, index: int) -> ShardResult | None:
        record = read_fresh(self.store, "shards", self.shard_key(index))
        return ShardResult(record) if record else None

    def save_shard(self, index: int, result: ShardResult) -> ShardResult:
        """Returns what `join` needs of it."""
        if self.store.folder:
            for subject in self.subjects:
                subject.prepared.identity(self.store).keep(self.store)
            self.store.write("shards", self.shard_key(index), {**result.record, **made_with()})
        return result

    def seconds(self, passes: int) -> float | None:
        """None where it is unknown: a detector that is not fitted yet may cost far more than its classifier."""
        attacked = self.subjects[-1]
        return None if attacked.model.is_stand_in and attacked.model.base else passes * attacked.seconds_per_pass

    def planned_fields(self) -> Json:
        names = self.names()
        return {name: names[name] for name in _PLANNED if name in names}

    @property
    def model_label(self) -> str:
        return self.label or str(self.subjects[0])

    def _job(self, index: int) -> Job:
        save = partial(self.save_shard, index)
        return Job(work=self.shard(index), save=save, label=str(self), passes=self.passes(index))

    def _plan(self, engine: Engine, missing: list[int]) -> None:
        passes, jobs = sum(map(self.passes, missing)), len(self.slices)
        seconds = self.seconds(passes) if passes else 0.0
        row = planned(self.job, self.model_label, self.planned_fields(), jobs, jobs - len(missing), seconds)
        engine.plan.append(row)
