"""Runs the jobs of one table or figure, and ties each record to its cell."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from rvbench.catalogue.detectors import AWARE_ATTACKS, run_detectors
from rvbench.core.errors import UserError
from rvbench.core.threat import Threat
from rvbench.evaluation.failures import Failure, PartlyFailed
from rvbench.evaluation.runner import Grid, Report
from rvbench.evaluation.scheduler import Scheduler
from rvbench.evaluation.transfer import Transfer, TransferReport
from rvbench.papers.cells import ATTACKED, STRONGEST, CellSpec
from rvbench.papers.experiment import Exhibit
from rvbench.papers.results import fingerprint, write_entry
from rvbench.records.schema import Json
from rvbench.records.summaries import labelled
from rvbench.reproduction.controls import ONLY_FOR_CRAFTING, viewed
from rvbench.reproduction.observations import OBSERVATIONS
from rvbench.reproduction.paper_run import PaperRun


def grouped(jobs: Iterable[CellSpec], key: Callable[[CellSpec], Any]) -> list[list[CellSpec]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[key(job)].append(job)
    return list(groups.values())


def job_label(job: CellSpec) -> str:
    method = labelled(job.detector or job.defense, dict(job.settings) | ({"view": job.view} if job.view else {}))
    return f"{method} on {job.dataset}"


def grid_key(paper_run: PaperRun, job: CellSpec) -> tuple:
    """What, apart from the model, jobs must have in common to share a grid."""
    return job.kind, job.eps, job.view, job.attack_settings, paper_run.paper.image_count(paper_run.scale, job)


def grid_of(paper_run: PaperRun, jobs: Sequence[CellSpec]) -> Grid:
    """For jobs that differ only in their attack. One radius, so that no point comes from a smaller one."""
    attacks = [paper_run.attack(job) for job in jobs if job.kind in ATTACKED]
    job, model = jobs[0], paper_run.model(jobs[0])
    attacked, threats = viewed(model, job.view) if job.view else model, [Threat("linf", job.eps)]
    if job.view in ONLY_FOR_CRAFTING:
        return Grid([model], attacks, threats, paper_run.conditions(job), source=attacked)
    return Grid([attacked], attacks, threats, paper_run.conditions(job))


def detections(paper_run: PaperRun, job: CellSpec, *, dry_run: bool = False) -> list[Any]:
    """Under all the paper's attacks on detectors, so that the attacker who may use them is the same in each table."""
    cells = (cell for exhibit in paper_run.paper.exhibits.values() for cell in exhibit.cells(paper_run.scale))
    names = list(dict.fromkeys(cell.spec.attack for cell in cells if cell.spec.kind == "detection"))
    names = [name for name in names if name != STRONGEST]
    setup = paper_run.detection_setup(job, [*names, *AWARE_ATTACKS])
    return run_detectors(setup, job.defense, [job.detector], names, [Threat("linf", job.eps)], dry_run=dry_run)


@dataclass
class TableRunner:
    """A failure ends its own cells and no others."""

    paper_run: PaperRun
    exhibit: Exhibit
    failures: list[Failure] = field(default_factory=list)

    def run(self) -> list[Failure]:
        planned = self.exhibit.jobs(self.paper_run.scale)
        groups = grouped(planned, lambda job: (job.strongest, grid_key(self.paper_run, job)))
        self._run_plan([jobs for jobs in groups if not jobs[0].detector and jobs[0].kind != "size"])
        for jobs in groups:
            if jobs[0].kind == "detection":
                with self._guarded(jobs[0]):
                    self._detect(jobs)
            elif jobs[0].kind in OBSERVATIONS:
                for job in jobs:
                    with self._guarded(job):
                        self._observe(job)
        return self.failures

    def _run_plan(self, groups: Sequence[list[CellSpec]]) -> None:
        """Also trains what observations need, so that workers can share that too."""
        if not groups:
            return
        setup, reports = self.paper_run.setup(groups[0][0]), list[tuple[list[CellSpec], Report | TransferReport]]()
        try:
            with Scheduler(setup.store, setup.where) as scheduler:
                for jobs in groups:
                    with self._guarded(jobs[0]):
                        grid = grid_of(self.paper_run, jobs)
                        transfer = Transfer(grid.models[0], grid.attacks, grid.threats, grid.conditions)
                        reports.append((jobs, (transfer if jobs[0].kind == "transfer" else grid).add_to(scheduler)))
                scheduler.run()
        finally:  # what finished before an interruption shows in the tables at once
            for jobs, report in reports:
                self.failures += [replace(each, what=self._what(jobs[0], each.what)) for each in report.failures]
                finished = {record["attack"]: record for record in report.records()}
                for job in jobs:
                    if job.attack in finished:
                        self._link(job, {"record": fingerprint(finished[job.attack])})

    def _observe(self, job: CellSpec) -> None:
        observed = OBSERVATIONS[job.kind](self.paper_run, job)
        if job.kind != "size":  # whose keys are the names of a model's parts
            observed = {"provenance": {"defense_settings": self.paper_run.method(job).keyed_settings()}} | observed
        self._link(job, {"observed": observed})

    def _detect(self, jobs: Sequence[CellSpec]) -> None:
        printed = {STRONGEST if each["aware"] else each["attack"]: each for each in detections(self.paper_run, jobs[0])}
        stored = list(self.paper_run.setup(jobs[0]).store.all("detections"))
        for job in jobs:
            self._link(job, {"record": fingerprint(_origin(printed[job.attack], stored))})

    def _link(self, job: CellSpec, contents: Json) -> None:
        paper, scale = self.paper_run.paper, self.paper_run.scale
        write_entry(self.paper_run.setup(job).store, paper, scale, job, paper.command(self.exhibit, scale), contents)

    def _what(self, job: CellSpec, detail: str = "") -> str:
        return f"{self.paper_run.paper.name} {self.exhibit.name}, {job_label(job)}" + (f" ({detail})" if detail else "")

    @contextmanager
    def _guarded(self, job: CellSpec) -> Iterator[None]:
        try:
            yield
        except PartlyFailed as error:
            self.failures += [replace(each, what=self._what(job, each.what)) for each in error.failures]
        except UserError as error:
            self.failures.append(Failure(self._what(job), error))


def _origin(printed: Json, stored: Sequence[Json]) -> Json:
    """The stored record behind one of `detect`, which leaves out the readings and may have renamed it."""
    names = {"cached", "profile", "training", *(name for name in printed if name.endswith("_changes"))}
    same = [record for record in stored if all(record.get(key) == printed[key] for key in printed.keys() - names)]
    return max(same, key=lambda record: sum(record.get(name) == printed[name] for name in names))
