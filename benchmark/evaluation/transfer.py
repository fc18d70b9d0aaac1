"""How well examples made on one model fool the others (Sec. 4.1.2 of the ACN paper)."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import product
from typing import cast

import numpy as np

from rvbench.core.errors import UserError
from rvbench.core.keys import digest
from rvbench.core.model import Ensemble
from rvbench.core.seeds import seeded
from rvbench.core.target import Ledger
from rvbench.core.threat import Threat
from rvbench.evaluation.cells import JUDGE_VERSION, NamedAttack, require_norms
from rvbench.evaluation.failures import Failure
from rvbench.evaluation.freshness import read_fresh
from rvbench.evaluation.judge import judge
from rvbench.evaluation.prepared import Conditions, PreparedModel
from rvbench.evaluation.scheduler import PendingModel, Scheduler
from rvbench.evaluation.shards import propose, within_memory
from rvbench.execution.pool import Job, OnPass
from rvbench.models.named import NamedModel
from rvbench.records.outcomes import Outcomes, concatenate
from rvbench.records.schema import Json, StoredTransfer
from rvbench.records.statistics import accuracy_interval
from rvbench.records.transfers import between_members, success_fields


def members_of(named: NamedModel) -> list[NamedModel]:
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


@dataclass
class TransferReport:
    places: list[StoredTransfer | None]  # one for each threat and attack; None where it failed
    failures: list[Failure] = field(default_factory=list)

    def records(self) -> list[StoredTransfer]:
        return list(filter(None, self.places))


@dataclass(frozen=True)
class Transfer:
    """One job per attack and threat. Every image counts, also those that a member gets wrong when clean."""

    ensemble: NamedModel | PendingModel | Sequence[NamedModel]  # separate models count as one ensemble
    attacks: Sequence[NamedAttack]
    threats: Sequence[Threat]
    conditions: Conditions

    def __post_init__(self) -> None:
        require_norms(self.attacks, self.threats)

    def add_to(self, scheduler: Scheduler) -> TransferReport:
        """The report is complete once the scheduler has run."""
        report = TransferReport([None] * (len(self.threats) * len(self.attacks)))

        def start(named: NamedModel) -> None:
            self._start(scheduler, report, members_of(named), named.names())

        if isinstance(self.ensemble, Sequence):
            name = " + ".join(member.name for member in self.ensemble)
            self._start(scheduler, report, self.ensemble, {"defense": name, "defense_changes": {}})
        else:
            scheduler.once_trained(self.ensemble, self.conditions.device, start, report.failures)
        return report

    def _start(self, scheduler: Scheduler, report: TransferReport, members: Sequence[NamedModel], whole: Json) -> None:
        conditions, name = self.conditions, whole["defense"]
        if len(members) < 2:
            raise UserError("Transfer needs at least two models.")
        prepared_models = [scheduler.enter(member, conditions) for member in members]
        if len({prepared.target.num_classes for prepared in prepared_models}) > 1:
            raise UserError("The models differ in their number of classes, so they cannot share labels.")

        identities = [prepared.identity(scheduler.store) for prepared in prepared_models]

        def submit(place: int, threat: Threat, attack: NamedAttack) -> None:
            names = {"ensemble": name, **whole, **conditions.fields()}
            names |= {"attack": attack.name, "attack_changes": attack.changes, **asdict(threat)}
            names["members"] = [member.name for member in members]
            work = [identity.key for identity in identities], attack.identity, asdict(threat)
            key = digest(JUDGE_VERSION, work, conditions.images.digest, conditions.seed)
            label = f"{name}, transfer, {attack.name}, {threat}"

            def fill(record: Json, cached: bool = False) -> None:
                success = success_fields(record["outcomes"], [prepared.clean for prepared in prepared_models])
                report.places[place] = cast(StoredTransfer, {**record, **success, **names, "cached": cached})

            def keep(record: Json) -> None:
                for identity in identities:
                    identity.keep(scheduler.store)
                scheduler.store.write("transfers", key, {**record, **names})

            if stored := read_fresh(scheduler.store, "transfers", key, label):
                fill(stored, cached=True)
                return
            job = Job(
                function=_measure,
                work=_Matrix(prepared_models, attack, threat),
                reused=("prepared_models",),
                keep=keep,
                then=fill,
                failed=lambda error: report.failures.append(Failure(label, error)),
            )
            counts = [rows.stop - rows.start for rows in conditions.shard_slices(attack.attack.shard_size)]
            passes = (attack.attack.expected_shard_passes(each.target, n) for each in prepared_models for n in counts)
            scheduler.submit(label, sum(passes), job)

        for place, (threat, attack) in enumerate(product(self.threats, self.attacks)):
            submit(place, threat, attack)


@dataclass(frozen=True)
class _Matrix:
    prepared_models: list[PreparedModel]
    attack: NamedAttack
    threat: Threat


def _measure(work: _Matrix, on_pass: OnPass) -> Json:
    prepared_models, attack, threat = work.prepared_models, work.attack, work.threat
    conditions, started, ledger = prepared_models[0].conditions, time.perf_counter(), Ledger(on_pass=on_pass)
    slices, targets = conditions.shard_slices(attack.attack.shard_size), [e.target for e in prepared_models]

    def score_all(attacked: int, rows: slice) -> list[Outcomes]:
        x, y = (tensor.to(conditions.device) for tensor in conditions.images[rows])
        with seeded("transfer", conditions.seed, attack.name, asdict(threat), attacked, rows.start):
            points = propose(attack.name, attack.attack, replace(targets[attacked], ledger=ledger), x, y, threat)
            return [judge(replace(target, ledger=Ledger()), points, y, clean=False) for target in targets]

    outcomes = []
    for attacked in range(len(prepared_models)):
        parts = [within_memory(partial(score_all, attacked, rows), *targets) for rows in slices]
        outcomes.append([concatenate(column) for column in zip(*parts, strict=True)])

    n, matrix = len(conditions.images), np.array([[cell.accuracy for cell in row] for row in outcomes])
    average, encoded = float(between_members(matrix)), [[cell.to_json() for cell in row] for row in outcomes]
    warnings = [
        *(warning for prepared in prepared_models for warning in prepared.warnings()),
        *ledger.warnings.values(),
    ]
    return {
        "matrix": matrix.tolist(),
        "matrix_ci95": [[list(accuracy_interval(accuracy, n)) for accuracy in row] for row in matrix.tolist()],
        "average_transfer_robustness": average,
        "ci95": list(accuracy_interval(average, n)),
        "member_clean_accuracy": [prepared.clean.accuracy for prepared in prepared_models],
        "member_clean_outcomes": [prepared.clean.to_json() for prepared in prepared_models],
        **success_fields(encoded, [prepared.clean for prepared in prepared_models]),
        "forward_passes": ledger.forward,
        "backward_passes": ledger.backward,
        "seconds": time.perf_counter() - started,
        "warnings": list({warning.code: asdict(warning) for warning in warnings}.values()),
        "notes": [asdict(note) for note in ledger.notes],
        "outcomes": encoded,
        "provenance": {
            **conditions.provenance(),
            "weights_sha256": [prepared.weights_digest for prepared in prepared_models],
            "defense_settings": prepared_models[0].named.settings,
            "attack_version": attack.attack.version,
            "attack_settings": attack.attack.settings(),
        },
    }
