"""Runs grids of models, attacks and radii."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from rvbench.core.errors import UserError
from rvbench.core.threat import Threat
from rvbench.evaluation.cells import Cell, NamedAttack, require_norms
from rvbench.evaluation.eight_bit import require_a_level
from rvbench.evaluation.failures import Failure
from rvbench.evaluation.kept_points import Keep
from rvbench.evaluation.prepared import Conditions, PreparedModel
from rvbench.evaluation.scheduler import PendingModel, Scheduler
from rvbench.evaluation.shards import Shard, ShardResult, run_shard
from rvbench.execution.pool import Job
from rvbench.execution.workers import IN_PROCESS, Workers
from rvbench.models.named import NamedModel
from rvbench.records.schema import StoredRun
from rvbench.records.store import Store
from rvbench.records.summaries import worst_case_run


@dataclass
class Report:
    """Cells, grouped by model and threat, and what failed."""

    groups: list[list[Cell]] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    def records(self) -> list[StoredRun]:
        """One per finished cell and, where a group has several, their worst case."""
        records = []
        for group in self.groups:
            runs = [cell.record for cell in group if cell.record]
            records += [*runs, worst_case_run(runs)] if len(runs) > 1 else runs
        return records


@dataclass(frozen=True)
class Grid:
    """Every model under every attack and threat. A radius starts from what the next smaller one in its norm found."""

    models: Sequence[NamedModel | PendingModel]
    attacks: Sequence[NamedAttack]
    threats: Sequence[Threat]
    conditions: Conditions
    source: NamedModel | PendingModel | None = None  # the model that points are crafted on, if it is another
    keep: Keep = Keep.NOTHING

    def __post_init__(self) -> None:
        require_norms(self.attacks, self.threats)
        for threat in self.threats if self.conditions.goal.eight_bit else ():
            require_a_level(threat)

    @property
    def radii(self) -> list[Threat]:
        norms = [threat.norm for threat in self.threats]
        return sorted(set(self.threats), key=lambda threat: (norms.index(threat.norm), threat.eps))

    def curve(
        self, prepared: PreparedModel, attack: NamedAttack, source: PreparedModel | None, store: Store
    ) -> list[Cell]:
        cells: list[Cell] = []
        for threat in self.radii:
            smaller = cells[-1] if cells and cells[-1].threat.norm == threat.norm else None
            cells.append(Cell(prepared, attack, threat, store, source, smaller, self.keep))
        return cells

    def add_to(self, scheduler: Scheduler) -> Report:
        """The report is complete once the scheduler has run. Its order does not depend on which job ends first."""
        report = Report([[] for _ in range(len(self.models) * len(self.radii))])

        def evaluate(position: int, source: PreparedModel | None, named: NamedModel) -> None:
            prepared = scheduler.enter(named, self.conditions)
            if source and prepared.target.num_classes != source.target.num_classes:
                raise UserError(f"The source {source.named.name} and the scored model differ in their classes.")
            for attack in self.attacks:
                curve = self.curve(prepared, attack, source, scheduler.store)
                for group, cell in zip(report.groups[position * len(curve) :], curve, strict=False):
                    group.append(cell)
                _run_curve(scheduler, curve, report.failures)

        def start(source: NamedModel | None) -> None:
            crafted_on = scheduler.enter(source, self.conditions) if source else None
            # Trainings go first, because they take longest.
            for position, named in sorted(enumerate(self.models), key=lambda pair: isinstance(pair[1], NamedModel)):
                then = partial(evaluate, position, crafted_on)
                scheduler.once_trained(named, self.conditions.device, then, report.failures)

        if self.source:
            scheduler.once_trained(self.source, self.conditions.device, start, report.failures)
        else:
            start(None)
        return report


def run_grids(grids: Sequence[Grid], store: Store, workers: Workers = IN_PROCESS) -> list[Report]:
    """A failure ends its own training or cell, and nothing else."""
    with Scheduler(store, workers) as scheduler:
        reports = [grid.add_to(scheduler) for grid in grids]
        scheduler.run()
    return [Report([group for group in report.groups if group], report.failures) for report in reports]


def run_grid(
    models: Sequence[NamedModel | PendingModel],
    attacks: Sequence[NamedAttack],
    threats: Sequence[Threat],
    conditions: Conditions,
    store: Store,
    *,
    source: NamedModel | PendingModel | None = None,
    keep: Keep = Keep.NOTHING,
    workers: Workers = IN_PROCESS,
) -> Report:
    return run_grids([Grid(models, attacks, threats, conditions, source, keep)], store, workers)[0]


def _run_curve(scheduler: Scheduler, curve: list[Cell], failures: list[Failure]) -> None:
    """Submit the shards of the first cell that is not stored, and come back for the next when they have ended."""
    for position, cell in enumerate(curve):
        if cell.smaller and not cell.smaller.record:
            cell.smaller = cell.smaller.smaller
        try:
            if shards := cell.missing_shards():
                _Pending(scheduler, cell, curve[position + 1 :], failures, shards).submit()
                return
        except Exception as error:  # a plug-in attack can raise anything
            failures.append(Failure(str(cell), error))


@dataclass
class _Pending:
    """A cell whose shards are on their way."""

    scheduler: Scheduler
    cell: Cell
    larger: list[Cell]
    failures: list[Failure]
    shards: dict[int, Shard]
    later_passes: int = 0  # of the larger radii, as far as this cell can tell
    has_failed: bool = False

    def submit(self) -> None:
        self.later_passes = len(self.larger) * sum(shard.expected_passes for shard in self.shards.values())
        self.scheduler.expect(self.later_passes)
        for index, shard in self.shards.items():
            job = Job(
                function=run_shard,
                work=shard,
                reused=("target", "source"),
                keep=partial(self.cell.save, index),
                then=partial(self.ended, index),
                failed=partial(self.ended, index),
            )
            self.scheduler.submit(str(self.cell), shard.expected_passes, job)

    def ended(self, index: int, outcome: ShardResult | Exception) -> None:
        if not isinstance(outcome, Exception):
            self.cell.add(index, outcome)
        elif not self.has_failed:
            self.has_failed = True
            self.failures.append(Failure(str(self.cell), outcome))
        del self.shards[index]
        if not self.shards:
            self.scheduler.expect(-self.later_passes)
            _run_curve(self.scheduler, self.larger, self.failures)
