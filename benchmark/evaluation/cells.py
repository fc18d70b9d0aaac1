"""One figure of a table: a model under one attack and threat, put together from its shards."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import product

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from rvbench.attacks.base import Attack
from rvbench.core.code_digest import code_digests
from rvbench.core.errors import Finding, UserError
from rvbench.core.files import atomic_write
from rvbench.core.keys import digest
from rvbench.core.model import Guarded
from rvbench.core.progress import say
from rvbench.core.threat import Threat
from rvbench.evaluation.freshness import made_with, read_fresh
from rvbench.evaluation.inspection import reject_class_notes
from rvbench.evaluation.kept_points import Harmed, Keep, most_harmed
from rvbench.evaluation.prepared import PreparedModel
from rvbench.evaluation.shards import Shard, ShardResult
from rvbench.records.outcomes import Outcomes, concatenate
from rvbench.records.schema import Json, RunNames, StoredRun
from rvbench.records.store import Store
from rvbench.records.summaries import accuracy_fields, defense_label, remark, robust_outcomes, total_effort

JUDGE_VERSION = 2  # raise it when the judge, the sharding or the seeding changes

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


def require_norms(attacks: Sequence[NamedAttack], threats: Sequence[Threat]) -> None:
    for named, threat in product(attacks, threats):
        named.attack.require_norm(named.name, threat.norm)


@dataclass
class Cell:
    prepared: PreparedModel
    attack: NamedAttack
    threat: Threat
    store: Store
    source: PreparedModel | None = None
    smaller: "Cell | None" = None  # the finished cell at the next smaller radius, whose points count here too
    keep: Keep = Keep.NOTHING
    record: StoredRun | None = None
    points: Tensor | None = None  # each image's worst point, if they are kept
    examples: list[Harmed] = field(default_factory=list)  # the few that were harmed most, unless nothing is kept
    _results: dict[int, ShardResult] = field(default_factory=dict)
    _computed: bool = False
    _earlier_names: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        return f"{self.prepared.named.name}, {self.attack.name}, {self.threat}"

    @cached_property
    def key(self) -> str:
        conditions = self.prepared.conditions
        models = [model and model.identity(self.store).key for model in (self.prepared, self.source)]
        work = self.attack.identity, asdict(self.threat), self.smaller and self.smaller.key
        return digest(
            JUDGE_VERSION, models, conditions.images.digest, work, conditions.seed, *conditions.goal.key_parts()
        )

    def missing_shards(self) -> dict[int, Shard]:
        """What remains to be run, by index, after taking all that the store has."""
        stored: StoredRun | None = read_fresh(self.store, self._kind, self.key, str(self))
        if stored and not self.keep:
            self._answer_with(stored)
            return {}
        self._earlier_names = {defense_label(stored), *stored.get("asked_as", ())} if stored else set()
        for index in range(len(self._slices)):
            if result := self._read_shard(index):
                self._take(index, result)
        missing = {index: self._shard(rows) for index, rows in enumerate(self._slices) if index not in self._results}
        self._finish_if_complete()
        return missing

    def missing_slices(self) -> list[slice]:
        """The images that `missing_shards` would cover, found without computing or writing anything."""
        if not self.keep and read_fresh(self.store, self._kind, self.key):
            return []
        return [rows for index, rows in enumerate(self._slices) if not self._read_shard(index)]

    def save(self, index: int, result: ShardResult) -> None:
        key = self._shard_key(index)
        for model in filter(None, (self.prepared, self.source)):
            model.identity(self.store).keep(self.store)
        if result.points is not None and (path := self.store.path("shards", key, ".safetensors")):
            with atomic_write(path) as file:
                rows = {} if result.rows is None else {"rows": torch.tensor(result.rows, dtype=torch.int64)}
                file.write(save({"points": result.points, **rows}))
        self.store.write("shards", key, {**result.record, **made_with()})

    def add(self, index: int, result: ShardResult) -> None:
        self._computed = True
        self._take(index, result)
        self._finish_if_complete()

    def _take(self, index: int, result: ShardResult) -> None:
        rows = self._slices[index]
        self.examples = most_harmed([*self.examples, *result.harmed(self._before[rows], rows.start)])
        self._results[index] = result if self.keep is Keep.ALL else ShardResult(result.record, None)

    @property
    def _kind(self) -> str:
        return self.prepared.conditions.goal.kind

    @cached_property
    def _slices(self) -> list[slice]:
        return self.prepared.conditions.shard_slices(self.attack.attack.shard_size)

    def _shard_key(self, index: int) -> str:
        """Another device may cut the images elsewhere."""
        usual = next(self.prepared.conditions.images.slices(self.attack.attack.shard_size))
        return digest(self.key, index, *([] if self._slices[0] == usual else [self._slices[0].stop]))

    @cached_property
    def _before(self) -> Outcomes:
        return (
            robust_outcomes(self.smaller.record) if self.smaller and self.smaller.record else self.prepared.unattacked
        )

    def _shard(self, rows: slice) -> Shard:
        conditions = self.prepared.conditions
        return Shard(
            target=self.prepared.target,
            source=self.source.target if self.source else None,
            attack_name=self.attack.name,
            attack=self.attack.attack,
            threat=self.threat,
            images=conditions.images.subset(torch.arange(rows.start, rows.stop)),
            before=self._before[rows],
            seed=(conditions.seed, self.attack.name, asdict(self.threat), rows.start),
            judge_seed=(conditions.seed, rows.start),
            device=conditions.device,
            keep=self.keep,
            wanted=None if self.prepared.wanted is None else self.prepared.wanted[rows].clone(),
            eight_bit=conditions.goal.eight_bit,
        )

    def _read_shard(self, index: int) -> ShardResult | None:
        key = self._shard_key(index)
        record, path = read_fresh(self.store, "shards", key), self.store.path("shards", key, ".safetensors")
        if record and not self.keep:
            return ShardResult(record, None)
        if record and path and path.exists():
            try:
                tensors = load_file(path)
            except SafetensorError:
                say(f"{path} is truncated or damaged: computing it again.")
                return None
            if "rows" not in tensors:
                return ShardResult(record, tensors["points"])
            if self.keep is Keep.EXAMPLES:
                return ShardResult(record, tensors["points"], tensors["rows"].tolist())
        return None

    def _answer_with(self, stored: StoredRun) -> None:
        name, others = defense_label(self._names()), stored.get("asked_as", [])
        if not self.prepared.named.is_built_in and name not in (defense_label(stored), *others):
            try:
                self.store.write(self._kind, self.key, {**stored, "asked_as": sorted([*others, name])})
            except UserError as error:
                say(f"{error} The store knows {name} only as {defense_label(stored)}.")
        warnings = {
            warning["code"]: warning for warning in stored["warnings"] if warning["code"] not in _OF_THE_COMMAND
        }
        for finding in self.prepared.warnings(stored["clean_accuracy"]):
            if finding.code in _OF_THE_COMMAND:
                warnings[finding.code] = remark(finding)
        self.record = {**stored, **self._names(), "warnings": list(warnings.values()), "cached": True}

    def _names(self) -> RunNames:
        source = self.source.named.name if self.source else None
        return {
            **self.prepared.names(),
            "attack": self.attack.name,
            "attack_changes": self.attack.changes,
            "source": source,
            "norm": self.threat.norm,
            "eps": self.threat.eps,
            **self.prepared.conditions.goal.fields(),
        }

    def _finish_if_complete(self) -> None:
        if len(self._results) < len(self._slices):
            return
        results = [self._results[index] for index in range(len(self._slices))]
        shards = [result.record for result in results]
        outcomes = concatenate([Outcomes.from_json(shard["outcomes"]) for shard in shards])
        # Only a randomised model's fresh draws can make the new points score higher; then the old ones stand.
        improved = outcomes.accuracy <= self._before.accuracy
        outcomes = outcomes if improved else self._before
        if self.keep is Keep.ALL:
            self.points = self._assemble_points(results if improved else [])
        self._results.clear()
        record: StoredRun = {
            **self._names(),
            **self.prepared.clean_fields(),
            **accuracy_fields(outcomes),
            **total_effort(shards, self._warnings()),
            "outcomes": {"clean": self.prepared.clean.to_json(), "robust": outcomes.to_json()},
        }
        conditions = self.prepared.conditions
        if conditions.goal.target is None:  # the images of a wanted class are left out on purpose
            record["notes"] += map(remark, reject_class_notes(self.prepared.target, conditions.images.labels))
        if others := self._earlier_names - {defense_label(record)}:
            record["asked_as"] = sorted(others)
        if self.store.folder:
            attack = {"attack_version": self.attack.attack.version, "attack_settings": self.attack.attack.settings()}
            smaller_eps = self.smaller.threat.eps if self.smaller else None
            record["provenance"] = {**self.prepared.provenance(self.store), **attack, "includes_eps": smaller_eps}
            # Shards may have run on other machines, or before an interruption.
            machines = {record["provenance"]["hardware"], *filter(None, (shard.get("hardware") for shard in shards))}
            record["provenance"]["hardware"] = "; ".join(sorted(machines))
            self.store.write(self._kind, self.key, record)
        self.record = {**record, "cached": not self._computed}

    def _assemble_points(self, results: list[ShardResult]) -> Tensor:
        inherited = self.smaller.points if self.smaller else None
        points = self.prepared.conditions.images[:][0] if inherited is None else inherited.clone()
        for rows, result in zip(self._slices, results, strict=False):
            assert result.points is not None
            points[rows][result.record["new_rows"]] = result.points
        return points

    def _warnings(self) -> list[Finding]:
        warnings = self.prepared.warnings()
        if isinstance(self.prepared.target.model, Guarded) and not self.attack.attack.knows_detector:
            message = f"{self.attack.name} ignores the detector, which flatters it. Use cascade or orthogonal_pgd."
            warnings.append(Finding("detector_ignored", message))
        return warnings
