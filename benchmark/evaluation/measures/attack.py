"""One figure of a table: a model under one attack and threat."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from rvbench.attacks.base import Attack
from rvbench.core.code_digest import code_digests
from rvbench.core.errors import Finding, UserError
from rvbench.core.files import atomic_write
from rvbench.core.model import Guarded
from rvbench.core.progress import say
from rvbench.core.threat import Threat
from rvbench.evaluation.eight_bit import require_a_level
from rvbench.evaluation.engine.measurement import JUDGE_VERSION, Measurement
from rvbench.evaluation.engine.models import Subject
from rvbench.evaluation.engine.task import NeedFailed, Steps
from rvbench.evaluation.inspection import reject_class_notes
from rvbench.evaluation.kept_points import Harmed, Keep, most_harmed
from rvbench.evaluation.shards import AttackShard, Shard, ShardResult
from rvbench.records.outcomes import Outcomes, concatenate
from rvbench.records.queries import query_fields
from rvbench.records.schema import Json, StoredRun
from rvbench.records.summaries import (
    accuracy_fields,
    defense_label,
    remark,
    robust_outcomes,
    total_effort,
    worst_case_run,
)

# These depend on how a model and its images were given, or on today's rule, neither of which a key covers.
_OF_THE_COMMAND = ("near_chance", "not_normalized", "accuracy_mismatch")


@dataclass(frozen=True)
class NamedAttack:
    name: str
    attack: Attack
    changes: Json = field(default_factory=dict)  # the settings that differ from the profile

    @cached_property
    def identity(self) -> list:
        """A plug-in's author may forget to raise its version, so its code counts too."""
        return [self.name, self.attack.version, self.attack.keyed_settings(), code_digests(self.attack)]

    def names(self) -> Json:
        return {"attack": self.name, "attack_changes": self.changes}

    def provenance(self) -> Json:
        return {"attack_version": self.attack.version, "attack_settings": self.attack.settings()}

    def require_norm(self, threat: Threat) -> None:
        self.attack.require_norm(self.name, threat.norm)


@dataclass(eq=False)
class Cell(Measurement):
    subject: Subject
    attack: NamedAttack
    threat: Threat
    source: Subject | None = None  # the model that points are crafted on, if it is another
    smaller: "Cell | None" = None  # the cell at the next smaller radius, whose points count here too
    kept: Keep = Keep.NOTHING  # only without a smaller one
    points: Tensor | None = field(default=None, init=False)  # each image's worst point, if all are kept
    examples: list[Harmed] = field(default_factory=list, init=False)  # those harmed most, unless nothing is kept

    def __post_init__(self) -> None:
        self.subjects = [self.subject, *filter(None, [self.source])]
        self.kind, self.shard_size = self.conditions.goal.kind, self.attack.attack.shard_size
        self.attack.require_norm(self.threat)
        if self.conditions.goal.eight_bit:
            require_a_level(self.threat)
        if self.conditions.goal.queries:
            self.smaller = None  # each radius has the whole budget, and counts of its own

    def __str__(self) -> str:
        return f"{self.model_label}, {self.attack.name}, {self.threat}"

    def before_key(self) -> Steps:
        yield self.subjects
        if self.source and self.subject.target.num_classes != self.source.target.num_classes:
            raise UserError(f"The source {self.source} and the scored model differ in their classes.")
        target = self.subject.target
        if self.conditions.goal.queries and (self.source or target.randomized or target.company is not None):
            raise UserError(
                "--queries needs a model whose answer depends on the image alone, and no --source: one lucky answer "
                "would end an image's count. Leave it out."
            )
        with suppress(NeedFailed):
            yield filter(None, [self.smaller])
        if self.smaller and self.smaller.error:
            self.smaller = self.smaller.smaller

    def key_parts(self, models: list[str]) -> Sequence[Any]:
        under = self.conditions
        work = self.attack.identity, asdict(self.threat), self.smaller and self.smaller.key
        return JUDGE_VERSION, [*models, None][:2], under.images.digest, work, under.seed, *under.goal.key_parts()

    def names(self) -> Json:
        source = {"source": self.source.model.named.name if self.source else None}
        return self.subject.names() | self.attack.names() | source | asdict(self.threat) | self.conditions.goal.fields()

    def can_answer(self) -> bool:
        return self.stored is not None and not self.kept

    def shard(self, index: int) -> Shard:
        under, rows, wanted = self.conditions, self.slices[index], self.subject.prepared.wanted
        return AttackShard(
            **self.part(index),
            target=self.subject.target,
            source=self.source.target if self.source else None,
            attack_name=self.attack.name,
            attack=self.attack.attack,
            threat=self.threat,
            before=self._before[rows],
            keep=self.kept,
            wanted=None if wanted is None else wanted[rows].clone(),
            eight_bit=under.goal.eight_bit,
            queries=under.goal.queries,
        )

    def passes(self, index: int) -> int:
        is_untrained = self.subject.model.is_stand_in
        standing = self.count(index) if is_untrained else np.count_nonzero(self._before.selection[self.slices[index]])
        if queries := self.conditions.goal.queries:
            return queries * int(standing)
        return self.attack.attack.expected_shard_passes(self.subjects[-1].target, int(standing)) * (self.threat.eps > 0)

    def read_shard(self, index: int) -> ShardResult | None:
        result, path = super().read_shard(index), self._points_file(index)
        if not (result and self.kept):
            return result
        try:
            tensors = load_file(path) if path and path.exists() else {}
        except SafetensorError:
            say(f"{path} is truncated or damaged: computing it again.")
            return None
        if not tensors or ("rows" in tensors and self.kept is Keep.ALL):
            return None
        rows = tensors["rows"].tolist() if "rows" in tensors else None
        return self._taken(index, ShardResult(result.record, tensors["points"], rows))

    def save_shard(self, index: int, result: ShardResult) -> ShardResult:
        path = self._points_file(index)
        if path and result.points is None:
            path.unlink(missing_ok=True)  # the points of an earlier search, which had other outcomes
        elif path and result.points is not None:
            rows = {} if result.rows is None else {"rows": torch.tensor(result.rows, dtype=torch.int64)}
            with atomic_write(path) as file:
                file.write(save({"points": result.points, **rows}))
        return self._taken(index, super().save_shard(index, result))

    def join(self, results: list[ShardResult]) -> Json:
        prepared, shards = self.subject.prepared, list[Any](result.record for result in results)
        outcomes = concatenate([Outcomes.from_json(shard["outcomes"]) for shard in shards])
        # Only a randomised model's fresh draws can make the new points score higher; then the old ones stand.
        improved = outcomes.accuracy <= self._before.accuracy
        outcomes = outcomes if improved else self._before
        if self.kept is Keep.ALL:
            self.points = self._assembled(results if improved else [])
        record: Json = {
            **prepared.clean_fields(),
            **accuracy_fields(outcomes),
            **total_effort(shards, self._warnings()),
            "outcomes": {"clean": prepared.clean.to_json(), "robust": outcomes.to_json()},
        }
        if queries := self.conditions.goal.queries:
            record |= query_fields([count for shard in shards for count in shard["queries_used"]], queries)
        if self.conditions.goal.target is None:  # the images of a wanted class are left out on purpose
            record["notes"] += map(remark, reject_class_notes(prepared.target, self.conditions.images.labels))
        if others := self._stored_names() - {defense_label(self.subject.names())}:
            record["asked_as"] = sorted(others)
        return record

    def provenance(self) -> Json:
        smaller_eps = self.smaller.threat.eps if self.smaller else None
        return super().provenance() | self.attack.provenance() | {"includes_eps": smaller_eps}

    def answer(self, stored: Json) -> Json:
        found = map(remark, self.subject.prepared.warnings(stored["clean_accuracy"]))
        warnings = {each["code"]: each for each in stored["warnings"] if each["code"] not in _OF_THE_COMMAND}
        warnings |= {each["code"]: each for each in found if each["code"] in _OF_THE_COMMAND}
        return super().answer(stored) | {"warnings": list(warnings.values())}

    def keep(self) -> None:
        """A stored result also learns each other name under which a user's model asked for it."""
        super().keep()
        name = defense_label(self.subject.names())
        if self.can_answer() and not self.subject.model.named.is_built_in and name not in self._stored_names():
            asked_as = sorted([*self.stored.get("asked_as", ()), name])
            try:
                self.store.write(self.kind, self.key, self.stored | {"asked_as": asked_as})
            except UserError as error:  # a read-only store may still answer
                say(f"{error} The store knows {name} only as {defense_label(self.stored)}.")

    @cached_property
    def _before(self) -> Outcomes:
        smaller = self.smaller and self.smaller.record
        return robust_outcomes(smaller) if smaller else self.subject.prepared.unattacked

    def _points_file(self, index: int) -> Path | None:
        return self.store.folder and self.store.path("shards", self.shard_key(index), ".safetensors")

    def _stored_names(self) -> set[str]:
        return {defense_label(self.stored), *self.stored.get("asked_as", ())} if self.stored else set()

    def _taken(self, index: int, result: ShardResult) -> ShardResult:
        """Points take much memory, so only those that were asked for stay."""
        rows = self.slices[index]
        self.examples = most_harmed([*self.examples, *result.harmed(self._before[rows], rows.start)])
        return result if self.kept is Keep.ALL else ShardResult(result.record)

    def _assembled(self, results: list[ShardResult]) -> Tensor:
        points = self.conditions.images[:][0]
        for rows, result in zip(self.slices, results, strict=False):
            assert result.points is not None
            points[rows][result.record["new_rows"]] = result.points
        return points

    def _warnings(self) -> list[Finding]:
        warnings = self.subject.prepared.warnings()
        if isinstance(self.subject.target.model, Guarded) and not self.attack.attack.knows_detector:
            message = f"{self.attack.name} ignores the detector, which flatters it. Use cascade or orthogonal_pgd."
            warnings.append(Finding("detector_ignored", message))
        return warnings


def curves(subject: Subject, attacks: Sequence[NamedAttack], threats: Sequence[Threat], **shared: Any) -> list[Cell]:
    """Each attack under each threat. A radius starts from what the next smaller one in its norm found."""
    norms = [threat.norm for threat in threats]
    radii = sorted(set(threats), key=lambda threat: (norms.index(threat.norm), threat.eps))
    cells: list[Cell] = []
    for attack in attacks:
        for _, alike in groupby(radii, lambda threat: threat.norm):
            curve, smaller = list(alike), None
            for place, threat in enumerate(curve, 1):
                smaller = Cell(subject, attack, threat, smaller=smaller, followers=len(curve) - place, **shared)
                cells.append(smaller)
    return cells


def by_threat(cells: Sequence[Cell]) -> list[list[Cell]]:
    return [[cell for cell in cells if cell.threat == threat] for threat in dict.fromkeys(c.threat for c in cells)]


def with_worst_case(cells: Sequence[Cell]) -> list[StoredRun]:
    """The record of each finished cell and, where there are several, their worst case."""
    runs = [cell.record for cell in cells if cell.record]
    return [*runs, worst_case_run(runs)] if len(runs) > 1 else runs
