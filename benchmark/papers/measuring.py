"""Runs the jobs of one table or figure, and ties each record to its cell."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from rvbench.commands.detect import AWARE_ATTACKS, detect
from rvbench.commands.run import PartlyFailed
from rvbench.core.errors import UserError
from rvbench.core.threat import Threat
from rvbench.evaluation.plan import Failure, Plan
from rvbench.evaluation.runner import Grid, Report
from rvbench.evaluation.transfer import Transfer, TransferReport
from rvbench.papers.experiment import ATTACKED, STRONGEST, Exhibit, Measure
from rvbench.papers.observations import OBSERVATIONS
from rvbench.papers.results import fingerprint, write_entry
from rvbench.papers.workbench import Workbench
from rvbench.records.store import Record
from rvbench.records.summaries import defense_label


def grouped(jobs: Iterable[Measure], key: Callable[[Measure], Any]) -> list[list[Measure]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[key(job)].append(job)
    return list(groups.values())


def job_label(job: Measure) -> str:
    method = defense_label({"defense": job.detector or job.defense, "defense_changes": dict(job.settings)})
    return f"{method} on {job.dataset}"


def grid_of(bench: Workbench, jobs: Sequence[Measure]) -> Grid:
    """For jobs that differ only in their attack. One radius, so that no point comes from a smaller one."""
    attacks = [bench.attack(job) for job in jobs if job.kind in ATTACKED]
    return Grid([bench.subject(jobs[0])], attacks, [Threat("linf", jobs[0].eps)], bench.conditions(jobs[0]))


def detections(bench: Workbench, job: Measure, *, dry_run: bool = False) -> list[Record]:
    """Under all the paper's attacks on detectors, so that the attacker who may use them is the same in each table."""
    cells = (cell for exhibit in bench.paper.exhibits.values() for cell in exhibit.cells(bench.scale))
    names = list(dict.fromkeys(cell.measure.attack for cell in cells if cell.measure.kind == "detection"))
    options = bench.detection_options(job, [*names, *AWARE_ATTACKS])
    return detect(job.detector, names, job.eps, dry_run=dry_run, **options)


@dataclass
class Measuring:
    """A failure ends its own cells and no others."""

    bench: Workbench
    exhibit: Exhibit
    failures: list[Failure] = field(default_factory=list)

    def run(self) -> list[Failure]:
        groups = grouped(self.exhibit.jobs(self.bench.scale), lambda job: job.strongest)
        self._run_plan([jobs for jobs in groups if not jobs[0].detector and jobs[0].kind != "size"])
        for jobs in groups:
            if jobs[0].kind == "detection":
                with self._guarded(jobs[0]):
                    self._detect(jobs)
            elif jobs[0].kind in OBSERVATIONS:
                for job in jobs:
                    with self._guarded(job):
                        self._tie(job, {"observed": OBSERVATIONS[job.kind](self.bench, job)})
        return self.failures

    def _run_plan(self, groups: Sequence[list[Measure]]) -> None:
        """Also trains what observations need, so that workers can share that too."""
        if not groups:
            return
        setup, reports = self.bench.setup(groups[0][0]), list[tuple[list[Measure], Report | TransferReport]]()
        try:
            with Plan(setup.store, setup.where) as plan:
                for jobs in groups:
                    with self._guarded(jobs[0]):
                        grid = grid_of(self.bench, jobs)
                        transfer = Transfer(grid.subjects[0], grid.attacks, grid.threats, grid.conditions)
                        reports.append((jobs, (transfer if jobs[0].kind == "transfer" else grid).add_to(plan)))
                plan.run()
        finally:  # what finished before an interruption shows in the tables at once
            for jobs, report in reports:
                self.failures += [replace(each, what=self._what(jobs[0], each.what)) for each in report.failures]
                finished = {record["attack"]: record for record in report.records()}
                for job in jobs:
                    if job.attack in finished:
                        self._tie(job, {"record": fingerprint(finished[job.attack])})

    def _detect(self, jobs: Sequence[Measure]) -> None:
        printed = {STRONGEST if each["aware"] else each["attack"]: each for each in detections(self.bench, jobs[0])}
        stored = list(self.bench.setup(jobs[0]).store.all("detections"))
        for job in jobs:
            self._tie(job, {"record": fingerprint(_origin(printed[job.attack], stored))})

    def _tie(self, job: Measure, contents: Record) -> None:
        paper, scale = self.bench.paper, self.bench.scale
        write_entry(self.bench.setup(job).store, paper, scale, job, paper.command(self.exhibit, scale), contents)

    def _what(self, job: Measure, detail: str = "") -> str:
        return f"{self.bench.paper.name} {self.exhibit.name}, {job_label(job)}" + (f" ({detail})" if detail else "")

    @contextmanager
    def _guarded(self, job: Measure) -> Iterator[None]:
        try:
            yield
        except PartlyFailed as error:
            self.failures += [replace(each, what=self._what(job, each.what)) for each in error.failures]
        except UserError as error:
            self.failures.append(Failure(self._what(job), error))


def _origin(printed: Record, stored: Sequence[Record]) -> Record:
    """The stored record behind one of `detect`, which leaves out the readings and may have renamed it."""
    names = {"cached", "profile", *(name for name in printed if name.endswith("_changes"))}
    same = [record for record in stored if all(record.get(key) == printed[key] for key in printed.keys() - names)]
    return max(same, key=lambda record: sum(record.get(name) == printed[name] for name in names))
