from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

from rvbench.api.keywords import Planned, public
from rvbench.catalogue.setup import Setup
from rvbench.core.keys import digest
from rvbench.core.outputs import keep_ledger_in
from rvbench.core.progress import say
from rvbench.evaluation.engine.loop import Engine
from rvbench.evaluation.engine.task import Failure, PartlyFailed
from rvbench.options import Options
from rvbench.papers.cells import CellSpec
from rvbench.papers.experiment import Exhibit, chosen_exhibits, load_papers
from rvbench.papers.results import Archive, Results
from rvbench.records.schema import PaperReport
from rvbench.reports.papers import require_room_for_report, write_report
from rvbench.reproduction.cells import PaperCell, Tasks, model_of
from rvbench.reproduction.paper_run import PaperRun


@public("paper")
def reproduce(options: Options) -> list[PaperReport]:
    """Train and evaluate what a paper's tables and figures need, and write them under `results`/reports.

    Each record names a paper, its scale and the folder of its report.
    """
    papers, setup = load_papers(options["paper"]), Setup(**options)
    engine, scale = setup.engine(), (setup.profile, options["n"], options["settings"])
    paper_runs = {each.name: PaperRun(each, each.scale(*scale), options) for each in papers}
    chosen = sorted(chosen_exhibits(papers, options["table"], options["figure"]), key=lambda pair: pair[1].turn)
    steps = [(paper_runs[owner.name], exhibit) for owner, exhibit in chosen]
    for paper_run, exhibit in steps:
        paper_run.check(exhibit.jobs(paper_run.scale))
    if not engine.is_dry:
        return run_exhibits(steps, engine)
    by_model = defaultdict(list)  # one at a time, since all would not fit in memory
    for paper_run, exhibit in steps:
        for job in exhibit.jobs(paper_run.scale):
            by_model[paper_run.paper.name, model_of(job)].append((exhibit, job))
    failures = [each for (name, _), cells in by_model.items() for each in _run(name, paper_runs[name], cells, engine)]
    raise PartlyFailed(failures, engine.planned()) if failures else Planned(engine.planned())


def run_exhibits(steps: Sequence[tuple[PaperRun, Exhibit]], engine: Engine) -> list[PaperReport]:
    reports = Path(engine.store.folder or "", "reports")
    for paper_run in {paper_run.paper.name: paper_run for paper_run, _ in steps}.values():
        require_room_for_report(paper_run.paper, paper_run.scale, reports / _folder_name(paper_run))
    keep_ledger_in(reports)
    records, failures = {}, []
    for place, (paper_run, exhibit) in enumerate(steps, 1):
        name, report = paper_run.paper.name, reports / _folder_name(paper_run)
        say(f"[{place}/{len(steps)}] {name} {exhibit.name}: {exhibit.title} ({paper_run.scale})")
        cells = [(exhibit, job) for job in exhibit.jobs(paper_run.scale)]
        failed = _run(f"{name} {exhibit.name}", paper_run, cells, engine)
        for failure in dict.fromkeys(map(str, failed)):
            say(f"Failed: {failure}")
        failures += failed
        records[name] = cast(PaperReport, {"paper": name, **asdict(paper_run.scale), "report": str(report)})
        # After each turn, so that a long run has its first tables on disk early.
        if not any(other is paper_run and later.turn == exhibit.turn for other, later in steps[place:]):
            write_report(Results(Archive(engine.store), paper_run.paper, paper_run.scale), report)
    if failures:
        raise PartlyFailed(failures, list(records.values()))
    return list(records.values())


def _run(what: str, paper_run: PaperRun, cells: Sequence[tuple[Exhibit, CellSpec]], engine: Engine) -> list[Failure]:
    tasks = Tasks(paper_run)
    failures = engine.run(PaperCell(tasks, exhibit, job) for exhibit, job in cells)
    return [replace(each, what=f"{what}, {each.what}") for each in failures]


def _folder_name(paper_run: PaperRun) -> str:
    """A trial must not overwrite the report of the real thing."""
    scale = paper_run.scale
    size = "" if scale.n == paper_run.paper.images[scale.profile] else f"-n{scale.n}"
    return scale.profile + size + (f"-variant-{digest(scale.settings)[:8]}" if scale.settings else "")
