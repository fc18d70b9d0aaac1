"""Runs a grid of models, attacks and radii."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from rvbench.core.errors import UserError
from rvbench.core.progress import progress_bar
from rvbench.core.threat import Threat
from rvbench.evaluation.cells import Cell, NamedAttack
from rvbench.evaluation.entrant import Conditions, entered
from rvbench.evaluation.shards import Shard, ShardResult, run_shard
from rvbench.evaluation.subject import Subject
from rvbench.records.store import Record, Store
from rvbench.records.summaries import worst_case_run


@dataclass(frozen=True)
class Failure:
    what: str
    error: Exception


@dataclass
class Report:
    """Finished cells, grouped by model and threat, and what failed."""

    groups: list[list[Cell]] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    def records(self) -> list[Record]:
        """One per cell and, where a group has several, their worst case."""
        records = []
        for group in self.groups:
            runs = [cell.record for cell in group if cell.record]
            records += [*runs, worst_case_run(runs)] if len(runs) > 1 else runs
        return records


def run_grid(
    subjects: Sequence[Subject],
    attacks: Sequence[NamedAttack],
    threats: Sequence[Threat],
    conditions: Conditions,
    store: Store,
    *,
    source: Subject | None = None,
    keep_points: bool = False,
) -> Report:
    """Radii run from small to large, and each starts from what the one before has found. A failure ends its cell only."""
    report = Report()
    with ExitStack() as stack:
        crafted_on = stack.enter_context(entered(source, conditions)) if source else None
        entrants = []
        for subject in subjects:
            try:
                entrants.append(stack.enter_context(entered(subject, conditions)))
            except UserError as error:
                report.failures.append(Failure(subject.name, error))
        if crafted_on and any(e.target.num_classes != crafted_on.target.num_classes for e in entrants):
            raise UserError(f"The source {crafted_on.subject.name} and the scored model differ in their classes.")
        groups: list[list[list[Cell]]] = [[] for _ in entrants]
        for threat in sorted(set(threats), key=lambda threat: threat.eps):
            for entrant, curve in zip(entrants, groups, strict=True):
                previous = (
                    [cell if cell.record else cell.smaller for cell in curve[-1]] if curve else [None] * len(attacks)
                )
                curve.append(
                    [
                        Cell(entrant, attack, threat, store, crafted_on, smaller, keep_points)
                        for attack, smaller in zip(attacks, previous, strict=True)
                    ]
                )
            report.failures += _run_cells([cell for curve in groups for cell in curve[-1]], str(threat))
    report.groups = [group for curve in groups for group in curve]
    return report


def _run_cells(cells: list[Cell], label: str) -> list[Failure]:
    failures: dict[int, Failure] = {}
    jobs: list[tuple[Cell, int, Shard]] = []
    for cell in cells:
        try:
            jobs += [(cell, index, shard) for index, shard in cell.missing_shards().items()]
        except UserError as error:
            failures[id(cell)] = Failure(str(cell), error)
    for position, result in _run_here([(str(cell), shard) for cell, _, shard in jobs], label):
        cell, index, _ = jobs[position]
        if isinstance(result, Exception):
            failures.setdefault(id(cell), Failure(str(cell), result))
        else:
            cell.add(index, result)
    return list(failures.values())


def _run_here(jobs: list[tuple[str, Shard]], label: str) -> Iterator[tuple[int, ShardResult | Exception]]:
    if not jobs:
        return
    with progress_bar(label, max(1, sum(shard.expected_passes for _, shard in jobs))) as bar:
        for position, (name, shard) in enumerate(jobs):
            bar.set_description_str(name, refresh=False)
            end = bar.n + shard.expected_passes
            result: ShardResult | Exception
            try:
                result = run_shard(shard, lambda passes, end=end: bar.update(min(passes, end - bar.n)))  # type: ignore[misc]
            except Exception as error:  # a user's model or attack can raise anything
                result = error
            bar.update(end - bar.n)
            yield position, result
