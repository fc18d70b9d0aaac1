"""Measures that give one value for each image, such as a distance or a proof."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, ClassVar

from torch import Tensor

from rvbench.attacks.gradients.safe_backward import gradient_errors
from rvbench.core.precision import true_float32
from rvbench.core.seeds import seeded
from rvbench.core.target import Ledger, Target
from rvbench.data.images import Images
from rvbench.evaluation.adaptation import unchanged_weights
from rvbench.evaluation.engine.measurement import JUDGE_VERSION, Measurement
from rvbench.evaluation.engine.models import Subject
from rvbench.evaluation.prepared import Conditions, PreparedModel
from rvbench.evaluation.shards import Shard, ShardResult
from rvbench.records.schema import Json
from rvbench.records.summaries import remark, total_effort


class Measure:
    kind: ClassVar[str]  # the folder of the store
    version: ClassVar[int] = 1  # raise it when the values may change
    shard_size: ClassVar[int] = 256
    expected_passes: ClassVar[int] = 1  # for each image
    has_estimate: ClassVar[bool] = True  # false where those passes say little about the time

    def settings(self) -> Json:
        """Fields of the record that tell this measure from others of its kind."""
        raise NotImplementedError

    def values(self, target: Target, x: Tensor, y: Tensor) -> list[Any]:
        """One JSON value for each image of a shard."""
        raise NotImplementedError

    def figures(self, values: list[Any], prepared: PreparedModel) -> Json:
        """The fields of the record that follow from the values of all images."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class _MeasureShard(Shard):
    reused = ("target",)

    target: Target
    measure: Measure

    def compute(self, ledger: Ledger) -> ShardResult:
        target = replace(self.target, ledger=ledger)
        with (
            seeded(self.measure.kind, self.seed, self.start),
            true_float32(self.device),
            gradient_errors(ignored=target.gradient_fails),
            unchanged_weights(target),
        ):
            return ShardResult({"values": self.measure.values(target, *self.on_device())})


@dataclass(eq=False)
class PerImage(Measurement):
    subject: Subject
    measure: Measure
    other_images: Images | None = None  # some of the subject's, or other versions of them

    def __post_init__(self) -> None:
        self.kind, self.shard_size, self.subjects = self.measure.kind, self.measure.shard_size, [self.subject]

    def __str__(self) -> str:
        """Without the settings, so that a model which is refused at every radius is named once."""
        return self.model_label

    @property
    def conditions(self) -> Conditions:
        return replace(self.subject.conditions, images=self.other_images or self.subject.conditions.images)

    def key_parts(self, models: list[str]) -> Sequence[Any]:
        work = self.kind, self.measure.version, self.measure.settings()
        return JUDGE_VERSION, models[0], self.conditions.images.digest, work, self.conditions.seed

    def names(self) -> Json:
        return self.subject.names() | self.measure.settings()

    def planned_fields(self) -> Json:
        others = [f"{name} {value}" for name, value in self.measure.settings().items() if name not in ("norm", "eps")]
        return super().planned_fields() | {"job": self.kind, "attack": ", ".join(others) or None}

    def shard(self, index: int) -> Shard:
        return _MeasureShard(**self.part(index), target=self.subject.target, measure=self.measure)

    def passes(self, index: int) -> int:
        return self.measure.expected_passes * self.count(index)

    def seconds(self, passes: int) -> float | None:
        return super().seconds(passes) if self.measure.has_estimate else None

    def join(self, results: list[ShardResult]) -> Json:
        shards: list[Any] = [result.record for result in results]
        values = [value for shard in shards for value in shard["values"]]
        return {**self.measure.figures(values, self.subject.prepared), **total_effort(shards)}

    def provenance(self) -> Json:
        return super().provenance() | {"data_sha256": self.conditions.images.digest}

    def answer(self, stored: Json) -> Json:
        """The model's own warnings depend on how it was given, so they are not stored."""
        warnings = [*map(remark, self.subject.prepared.warnings()), *stored["warnings"]]
        return super().answer(stored) | {"warnings": warnings}


def complete_records(tasks: Sequence[PerImage]) -> list[list[Any]]:
    """Those of each subject. One of which any part failed has none, so that no mean leaves a part out."""
    groups = ([task.record for task in group] for _, group in groupby(tasks, lambda task: task.subject))
    return [records for records in groups if all(records)]
