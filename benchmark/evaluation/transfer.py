"""How well examples made on one model fool the others (Sec. 4.1.2 of the ACN paper)."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import product

import numpy as np

from rvbench.core.errors import UserError
from rvbench.core.keys import digest
from rvbench.core.model import Ensemble
from rvbench.core.seeds import seeded
from rvbench.core.target import Ledger
from rvbench.core.threat import Threat
from rvbench.evaluation.cells import JUDGE_VERSION, NamedAttack
from rvbench.evaluation.entrant import Conditions, Entrant
from rvbench.evaluation.judge import judge
from rvbench.evaluation.plan import Failure, Plan, Untrained
from rvbench.evaluation.shards import propose, within_memory
from rvbench.evaluation.subject import Subject
from rvbench.execution.pool import Job, OnPass
from rvbench.records.outcomes import Outcomes, concatenate
from rvbench.records.statistics import accuracy_interval
from rvbench.records.store import Record


def members_of(subject: Subject) -> list[Subject]:
    model = subject.model
    if not isinstance(model, Ensemble):
        raise UserError(
            f"{subject.name} is not an ensemble, so it has no members. To craft on one model and score on another, "
            "use `rvbench run --source`."
        )
    if not model.members_classify:
        raise UserError(
            f"The members of {subject.name} are not classifiers (each predicts a part of a codeword), so accuracy "
            "between them is undefined. Use `rvbench run --source` to measure transfer to the whole ensemble."
        )
    return [
        Subject(f"member {index}", member, settings=subject.settings) for index, member in enumerate(model.members, 1)
    ]


@dataclass
class TransferReport:
    places: list[Record | None]  # one for each threat and attack; None where it failed
    failures: list[Failure] = field(default_factory=list)

    def records(self) -> list[Record]:
        return list(filter(None, self.places))


@dataclass(frozen=True)
class Transfer:
    """One job per attack and threat. Every image counts, also those that a member gets wrong when clean."""

    ensemble: Subject | Untrained | Sequence[Subject]  # separate models count as one ensemble
    attacks: Sequence[NamedAttack]
    threats: Sequence[Threat]
    conditions: Conditions

    def add_to(self, plan: Plan) -> TransferReport:
        """The report is complete once the plan has run."""
        report = TransferReport([None] * (len(self.threats) * len(self.attacks)))

        def start(subject: Subject) -> None:
            self._start(plan, report, subject.name, members_of(subject), subject.changes)

        if isinstance(self.ensemble, Sequence):
            self._start(plan, report, " + ".join(member.name for member in self.ensemble), self.ensemble, {})
        else:
            plan.once_trained(self.ensemble, self.conditions.device, start, report.failures)
        return report

    def _start(
        self, plan: Plan, report: TransferReport, name: str, members: Sequence[Subject], changes: Record
    ) -> None:
        conditions = self.conditions
        if len(members) < 2:
            raise UserError("Transfer needs at least two models.")
        entrants = [plan.enter(member, conditions) for member in members]
        if len({entrant.target.num_classes for entrant in entrants}) > 1:
            raise UserError("The models differ in their number of classes, so they cannot share labels.")

        def submit(place: int, threat: Threat, attack: NamedAttack) -> None:
            names = {"ensemble": name, "defense": name, "defense_changes": changes, **conditions.fields()}
            names |= {"attack": attack.name, "attack_changes": attack.changes, **asdict(threat)}
            names["members"] = [member.name for member in members]
            work = [entrant.key for entrant in entrants], attack.identity, asdict(threat)
            key = digest(JUDGE_VERSION, work, conditions.images.digest, conditions.seed)
            label = f"{name}, transfer, {attack.name}, {threat}"

            def fill(record: Record, cached: bool = False) -> None:
                report.places[place] = {**record, **names, "cached": cached}

            if stored := plan.store.read("transfers", key):
                fill(stored, cached=True)
                return
            job = Job(
                function=_measure,
                work=_Matrix(entrants, attack, threat),
                reused=("entrants",),
                keep=lambda record: plan.store.write("transfers", key, {**record, **names}),
                then=fill,
                failed=lambda error: report.failures.append(Failure(label, error)),
            )
            passes = sum(attack.attack.expected_passes(entrant.target) for entrant in entrants)
            plan.submit(label, passes * len(conditions.images), job)

        for place, (threat, attack) in enumerate(product(self.threats, self.attacks)):
            submit(place, threat, attack)


@dataclass(frozen=True)
class _Matrix:
    entrants: list[Entrant]
    attack: NamedAttack
    threat: Threat


def _measure(work: _Matrix, on_pass: OnPass) -> Record:
    entrants, attack, threat = work.entrants, work.attack, work.threat
    conditions, started, ledger = entrants[0].conditions, time.perf_counter(), Ledger(on_pass=on_pass)
    slices, targets = list(conditions.images.slices(attack.attack.shard_size)), [e.target for e in entrants]

    def score_all(attacked: int, rows: slice) -> list[Outcomes]:
        x, y = (tensor.to(conditions.device) for tensor in conditions.images[rows])
        with seeded("transfer", conditions.seed, attack.name, asdict(threat), attacked, rows.start):
            points = propose(attack.name, attack.attack, replace(targets[attacked], ledger=ledger), x, y, threat)
            return [judge(replace(target, ledger=Ledger()), points, y, clean=False) for target in targets]

    outcomes = []
    for attacked in range(len(entrants)):
        parts = [within_memory(partial(score_all, attacked, rows), *targets) for rows in slices]
        outcomes.append([concatenate(column) for column in zip(*parts, strict=True)])

    n, matrix = len(conditions.images), np.array([[cell.accuracy for cell in row] for row in outcomes])
    average = float(matrix[~np.eye(len(matrix), dtype=bool)].mean())
    warnings = [*(warning for entrant in entrants for warning in entrant.warnings()), *ledger.warnings.values()]
    return {
        "matrix": matrix.tolist(),
        "matrix_ci95": [[list(accuracy_interval(accuracy, n)) for accuracy in row] for row in matrix.tolist()],
        "average_transfer_robustness": average,
        "ci95": list(accuracy_interval(average, n)),
        "member_clean_accuracy": [entrant.clean.accuracy for entrant in entrants],
        "forward_passes": ledger.forward,
        "backward_passes": ledger.backward,
        "seconds": time.perf_counter() - started,
        "warnings": list({warning.code: asdict(warning) for warning in warnings}.values()),
        "notes": [asdict(note) for note in ledger.notes],
        "outcomes": [[cell.to_json() for cell in row] for row in outcomes],
        "provenance": {
            **conditions.provenance(),
            "weights_sha256": [entrant.provenance["weights_sha256"] for entrant in entrants],
            "defense_settings": entrants[0].subject.settings,
            "attack_version": attack.attack.version,
            "attack_settings": attack.attack.settings(),
        },
    }
