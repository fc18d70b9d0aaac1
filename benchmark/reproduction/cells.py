"""The cells of a paper's tables as ordinary tasks, each of which ties its result to its cell."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from rvbench.catalogue.detectors import AWARE_ATTACKS
from rvbench.core.threat import Threat
from rvbench.evaluation.engine.loop import Engine
from rvbench.evaluation.engine.measurement import Measurement
from rvbench.evaluation.engine.models import Model, Subject, planned
from rvbench.evaluation.engine.task import Steps, Task
from rvbench.evaluation.kept_points import Keep
from rvbench.evaluation.measures.attack import Cell
from rvbench.evaluation.measures.detection import detections, unaware_cells
from rvbench.evaluation.measures.transfer import Members, Transfer
from rvbench.papers.cells import ATTACKED, ONLY_FOR_CRAFTING, STRONGEST, CellSpec
from rvbench.papers.experiment import Exhibit
from rvbench.papers.results import ENTRIES, entry_key, fingerprint, write_entry
from rvbench.records.schema import Json
from rvbench.reproduction import observations
from rvbench.reproduction.controls import viewed
from rvbench.reproduction.paper_run import PaperRun, job_label

Made = TypeVar("Made")


def model_of(job: CellSpec) -> tuple:
    return job.defense, () if job.detector else job.settings, job.dataset


@dataclass(eq=False)
class _Reading(Task):
    """A dataset that is missing is reported once, and not by each of its cells."""

    paper_run: PaperRun
    job: CellSpec

    def __str__(self) -> str:
        return self.job.dataset

    def steps(self, engine: Engine) -> Steps:
        self.paper_run.setup(self.job).data.test  # noqa: B018 (reads it)
        yield ()


@dataclass
class Tasks:
    """Those of one run of the engine. Cells share whatever they have in common, such as a model with its images."""

    paper_run: PaperRun
    _made: dict[tuple, Any] = field(default_factory=dict)

    def measurement(self, job: CellSpec) -> Measurement:
        """At one radius, so that no point comes from a smaller one."""
        run = self.paper_run
        threat, attack, label = Threat("linf", job.eps), run.attack(job), job_label(job)
        if job.kind == "detection":
            return self._detection(job, threat)
        if job.kind == "transfer":
            members = self._shared(job, "members", lambda: Members([run.model(job)], run.conditions(job)))
            return Transfer(members, attack, threat, label=label)
        if job.source:
            source = self._subject(replace(job, defense=job.source, settings=()))
            return Cell(self._subject(job), attack, threat, source=source, label=label)
        if job.view in ONLY_FOR_CRAFTING:
            return Cell(self._subject(job), attack, threat, source=self._subject(job, job.view), label=label)
        return Cell(self._subject(job, job.view), attack, threat, label=label)

    def _subject(self, job: CellSpec, view: str = "") -> Subject:
        def make() -> Subject:
            model = self.paper_run.model(job)
            return Subject(viewed(model, view) if view else model, self.paper_run.conditions(job))

        return self._shared(job, ("subject", view), make)

    def _detection(self, job: CellSpec, threat: Threat) -> Measurement:
        """Under all the paper's attacks on detectors, so that the aware attacker is the same in each table."""
        paper_run, classifier, detector = self.paper_run, self._subject(job), (job.detector, job.settings)
        specs = (cell.spec for each in paper_run.paper.exhibits.values() for cell in each.cells(paper_run.scale))
        names = list(dict.fromkeys(each.attack for each in specs if each.kind == job.kind and each.attack != STRONGEST))
        unaware, aware = ([paper_run.attack(job, name) for name in each] for each in (names, AWARE_ATTACKS))
        label = classifier.model.label
        cells = self._shared(job, ("unaware", threat), lambda: unaware_cells(classifier, unaware, threat, label))
        guard = self._shared(job, detector, lambda: Subject(paper_run.guard(job), classifier.conditions))
        rows = self._shared(job, (detector, threat), lambda: detections(guard, cells, aware, job_label(job)))
        return rows[[*names, STRONGEST].index(job.attack)]

    def _shared(self, job: CellSpec, what: Any, make: Callable[[], Made]) -> Made:
        """Among the jobs that have the same defense and images."""
        key = what, model_of(job), job.kind, self.paper_run.paper.image_count(self.paper_run.scale, job)
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


@dataclass(eq=False)
class PaperCell(Task):
    tasks: Tasks
    exhibit: Exhibit
    job: CellSpec
    _contents: Json | None = None

    def __str__(self) -> str:
        return job_label(self.job)

    def steps(self, engine: Engine) -> Steps:
        paper_run, job = self.tasks.paper_run, self.job
        yield [engine.shared.setdefault((paper_run.paper.name, job.dataset), _Reading(paper_run, job))]
        if engine.is_dry and self._is_planned(engine):
            return
        if job.kind in ATTACKED:
            yield [measurement := self.tasks.measurement(job)]
            self._contents = measurement.record and {"record": fingerprint(measurement.record)}
        elif engine.is_dry:
            yield from self._plan(engine)
        elif job.kind == "size":  # whose keys are the names of a model's parts
            self._contents = {"observed": observations.size(paper_run, job)}
        else:
            observed = yield from self._observed()
            origin = {"provenance": {"defense_settings": paper_run.method(job).keyed_settings()}}
            self._contents = {"observed": origin | observed}

    def keep(self) -> None:
        paper_run = self.tasks.paper_run
        paper, scale, store = paper_run.paper, paper_run.scale, paper_run.setup(self.job).store
        assert self._contents
        write_entry(store, paper, scale, self.job, paper.command(self.exhibit, scale), self._contents)

    def _observed(self) -> Generator[Iterable[Task], None, Json]:
        """Its models are its own, so they stay on the CPU whatever other cells do."""
        paper_run, job = self.tasks.paper_run, self.job
        yield [model := self._model()]
        if job.kind == "noise":
            return observations.noise(paper_run, job, model.named.model)
        if job.kind == "detector_space":
            subject = Subject(paper_run.model(job), paper_run.conditions(job, 200))
            yield [cell := Cell(subject, paper_run.attack(job), Threat("linf", job.eps), kept=Keep.ALL)]
            return observations.detector_space(model.named.model, cell)
        return observations.OF_A_DEFENSE[job.kind](paper_run, job)

    def _model(self) -> Model:
        return (self.tasks.paper_run.guard if self.job.detector else self.tasks.paper_run.model)(self.job)

    def _is_planned(self, engine: Engine) -> bool:
        """By another table, or by a step of a sweep that states a default and so makes no other model."""
        paper_run = self.tasks.paper_run
        work = paper_run.paper.name, replace(self.job, settings=()), paper_run.method(self.job)
        is_planned, engine.shared[work] = work in engine.shared, None
        return is_planned

    def _plan(self, engine: Engine) -> Steps:
        """An observation has no estimate."""
        paper_run, job = self.tasks.paper_run, self.job
        yield [self._model()] if job.kind != "size" else []
        done = engine.store.read(ENTRIES, entry_key(paper_run.paper, paper_run.scale, job)) is not None
        fields = {**paper_run.conditions(job).fields(), "attack": job.attack or None}
        fields |= {"norm": "linf", "eps": job.eps} if job.attack else {}
        engine.plan.append(planned(job.kind, job_label(job), fields, 1, int(done), 0.0 if done else None))
