"""How well examples made on one model fool the others (Sec. 4.1.2 of the ACN paper)."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from rvbench.core.errors import UserError
from rvbench.core.model import Ensemble
from rvbench.core.seeds import seeded
from rvbench.core.target import Ledger, Target
from rvbench.core.threat import Threat
from rvbench.evaluation.engine.loop import Engine
from rvbench.evaluation.engine.measurement import JUDGE_VERSION, Measurement
from rvbench.evaluation.engine.models import Model, Subject
from rvbench.evaluation.engine.task import Steps, Task
from rvbench.evaluation.judge import judge
from rvbench.evaluation.measures.attack import NamedAttack
from rvbench.evaluation.prepared import Conditions
from rvbench.evaluation.shards import Shard, ShardResult, propose
from rvbench.models.named import NamedModel
from rvbench.records.outcomes import Outcomes, concatenate
from rvbench.records.schema import Json
from rvbench.records.statistics import accuracy_interval
from rvbench.records.summaries import total_effort
from rvbench.records.transfers import between_members, success_fields


@dataclass(eq=False)
class Members(Task):
    """Those of one ensemble, or several models that count as one ensemble."""

    models: Sequence[Model]
    conditions: Conditions
    subjects: list[Subject] = field(init=False)

    def __str__(self) -> str:
        return " + ".join(map(str, self.models))

    def steps(self, engine: Engine) -> Steps:
        yield self.models
        whole, *others = self.models
        members = self.models if others else [Model.of(each, whole.is_stand_in) for each in _members_of(whole.named)]
        if len(members) < 2:
            raise UserError("Transfer needs at least two models.")
        self.subjects = [Subject(member, self.conditions) for member in members]
        yield self.subjects
        if len({target.num_classes for target in self.targets}) > 1:
            raise UserError("The models differ in their number of classes, so they cannot share labels.")

    @cached_property
    def targets(self) -> list[Target]:
        """One list for all shards, so that it is sent to a worker once."""
        return [subject.target for subject in self.subjects]

    def names(self) -> Json:
        whole = {"defense": str(self), "defense_changes": {}} if len(self.models) > 1 else self.models[0].named.names()
        whole |= {"own_model": True} if all(model.named.settings is None for model in self.models) else {}
        members = list(map(str, self.subjects))
        return {"ensemble": whole["defense"], **whole, **self.conditions.fields(), "members": members}


def _members_of(named: NamedModel) -> list[NamedModel]:
    model = named.model
    if not isinstance(model, Ensemble):
        raise UserError(
            f"{named.name} is not an ensemble, so it has no members. To craft on one model and score on another, "
            "use `rvbench run --source`."
        )
    if not model.members_classify:
        raise UserError(
            f"The members of {named.name} are not classifiers (each predicts a part of a codeword), so accuracy "
            "between them is undefined. Use `rvbench run --source` to measure transfer to the whole ensemble."
        )
    return [
        NamedModel(f"member {index}", member, settings=named.settings, code=named.code, folder=named.folder)
        for index, member in enumerate(model.members, 1)
    ]


@dataclass(frozen=True, kw_only=True)
class _RowShard(Shard):
    """Examples made on one member, and scored on each."""

    reused = ("members",)

    members: list[Target]
    attacked: int
    attack: NamedAttack
    threat: Threat

    @property
    def targets(self) -> list[Target]:
        return self.members

    def compute(self, ledger: Ledger) -> ShardResult:
        (x, y), name, attacked = self.on_device(), self.attack.name, replace(self.members[self.attacked], ledger=ledger)
        with seeded("transfer", self.seed, name, asdict(self.threat), self.attacked, self.start):
            points = propose(name, self.attack.attack, attacked, x, y, self.threat)
            row = [judge(replace(member, ledger=Ledger()), points, y, clean=False) for member in self.members]
        return ShardResult({"values": [each.to_json() for each in row]})


@dataclass(eq=False)
class Transfer(Measurement):
    """The matrix of one attack and threat. Every image counts, also those that a member gets wrong when clean."""

    job = "transfer"

    members: Members
    attack: NamedAttack
    threat: Threat

    def __post_init__(self) -> None:
        self.attack.require_norm(self.threat)
        self.kind, self.shard_size = "transfers", self.attack.attack.shard_size
        self.label = self.label or str(self.members)

    def __str__(self) -> str:
        return f"{self.label}, transfer, {self.attack.name}, {self.threat}"

    @cached_property
    def slices(self) -> list[slice]:
        """Those of the first row of the matrix, then those of the second, and so on."""
        return self.cut_images() * len(self.subjects)

    def before_key(self) -> Steps:
        yield [self.members]
        self.subjects = self.members.subjects

    def key_parts(self, models: list[str]) -> Sequence[Any]:
        work = models, self.attack.identity, asdict(self.threat)
        return JUDGE_VERSION, work, self.conditions.images.digest, self.conditions.seed

    def names(self) -> Json:
        return self.members.names() | self.attack.names() | asdict(self.threat)

    def shard(self, index: int) -> Shard:
        members, attacked = self.members.targets, self._attacked(index)
        return _RowShard(**self.part(index), members=members, attacked=attacked, attack=self.attack, threat=self.threat)

    def passes(self, index: int) -> int:
        return self.attack.attack.expected_shard_passes(self.subjects[self._attacked(index)].target, self.count(index))

    def join(self, results: list[ShardResult]) -> Json:
        shards, members = list[Any](result.record for result in results), [each.prepared for each in self.subjects]
        rows: list[list[list[Outcomes]]] = [[] for _ in members]
        for index, shard in enumerate(shards):
            rows[self._attacked(index)].append(list(map(Outcomes.from_json, shard["values"])))
        outcomes = [[concatenate(column) for column in zip(*row, strict=True)] for row in rows]
        n, matrix = len(self.conditions.images), [[cell.accuracy for cell in row] for row in outcomes]
        average = float(between_members(np.array(matrix)))
        return {
            "matrix": matrix,
            "matrix_ci95": [[list(accuracy_interval(accuracy, n)) for accuracy in row] for row in matrix],
            "average_transfer_robustness": average,
            "ci95": list(accuracy_interval(average, n)),
            "member_clean_accuracy": [member.clean.accuracy for member in members],
            "member_clean_outcomes": [member.clean.to_json() for member in members],
            **self._success(encoded := [[cell.to_json() for cell in row] for row in outcomes]),
            **total_effort(shards, [warning for member in members for warning in member.warnings()]),
            "outcomes": encoded,
        }

    def provenance(self) -> Json:
        members = [each.prepared for each in self.subjects]
        models = {"weights_sha256": [each.weights_digest for each in members]}
        settings = {"defense_settings": members[0].named.settings}
        return self.conditions.provenance() | models | settings | self.attack.provenance()

    def answer(self, stored: Json) -> Json:
        """Older records lack the success rates, or the clean outcomes from which they follow."""
        return super().answer(stored) | (self._success(stored["outcomes"]) if stored["n_all_right"] is None else {})

    def _success(self, outcomes: list[list[Json]]) -> Json:
        return success_fields(outcomes, [each.prepared.clean for each in self.subjects])

    def _attacked(self, index: int) -> int:
        return index * len(self.subjects) // len(self.slices)
