from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, Unpack, cast, overload

from rvbench.api.keywords import Location, public
from rvbench.api.options import ReproduceOptions
from rvbench.api.tables import DEFAULT_PROFILE, DEFAULT_RESULTS
from rvbench.catalogue.setup import Setup, one_command
from rvbench.core.errors import UserError
from rvbench.core.keys import digest
from rvbench.core.outputs import keep_ledger_in
from rvbench.core.progress import say
from rvbench.evaluation.failures import Failure, PartlyFailed
from rvbench.papers.experiment import Exhibit, chosen_exhibits, load_papers
from rvbench.papers.results import Archive, Results
from rvbench.records.schema import PaperReport, PlannedJob
from rvbench.records.store import Store
from rvbench.reports.papers import require_room_for_report, write_report
from rvbench.reproduction.dry_run import planned_records
from rvbench.reproduction.paper_run import PaperRun
from rvbench.reproduction.table_runner import TableRunner, grouped


@overload
def reproduce(
    paper: str = "all",
    *,
    table: str | Sequence[str] = (),
    figure: str | Sequence[str] = (),
    profile: str = DEFAULT_PROFILE,
    n: int | None = None,
    settings: Mapping[str, Any] | None = None,
    results: Location = DEFAULT_RESULTS,
    dry_run: Literal[False] = False,
    **options: Unpack[ReproduceOptions],
) -> list[PaperReport]: ...
@overload
def reproduce(paper: str = ..., *, dry_run: Literal[True], **options: Any) -> list[PlannedJob]: ...
@public  # type: ignore[misc]  # the second overload takes any keywords
def reproduce(
    paper: str = "all",
    *,
    table: str | Sequence[str] = (),
    figure: str | Sequence[str] = (),
    profile: str = DEFAULT_PROFILE,
    n: int | None = None,
    settings: Mapping[str, Any] | None = None,
    results: Location = DEFAULT_RESULTS,
    dry_run: bool = False,
    **options: Unpack[ReproduceOptions],
) -> list[PaperReport] | list[PlannedJob]:
    """Train and evaluate what a paper's tables and figures need, and write them under `results`/reports.

    Each record names a paper, its scale and the folder of its report. With `dry_run` they describe the plan instead.
    """
    papers, shared = load_papers(paper), dict[str, Any](options, results=results)
    Setup(**shared).where  # noqa: B018 (refuses a wrong device or number of workers once, and at once)
    paper_runs = {each.name: PaperRun(each, each.scale(profile, n, settings), shared) for each in papers}
    chosen = sorted(chosen_exhibits(papers, table, figure), key=lambda pair: pair[1].turn)
    steps = [(paper_runs[owner.name], exhibit) for owner, exhibit in chosen]
    for paper_run, exhibit in steps:
        paper_run.check(exhibit.jobs(paper_run.scale))
    with one_command(dry_run):
        records, failures = _plan(steps) if dry_run else run_exhibits(steps, Path(results).expanduser())
    if failures:
        raise PartlyFailed(failures, records)
    return records


def run_exhibits(steps: Sequence[tuple[PaperRun, Exhibit]], folder: Path) -> tuple[list[PaperReport], list[Failure]]:
    for paper_run in {paper_run.paper.name: paper_run for paper_run, _ in steps}.values():
        require_room_for_report(paper_run.paper, paper_run.scale, folder / "reports" / _folder_name(paper_run))
    keep_ledger_in(folder / "reports")
    records, failures = {}, []
    for place, (paper_run, exhibit) in enumerate(steps, 1):
        name, report = paper_run.paper.name, folder / "reports" / _folder_name(paper_run)
        say(f"[{place}/{len(steps)}] {name} {exhibit.name}: {exhibit.title} ({paper_run.scale})")
        failed = TableRunner(paper_run, exhibit).run()
        for failure in failed:
            say(f"Failed: {failure}")
        failures += failed
        records[name] = cast(PaperReport, {"paper": name, **asdict(paper_run.scale), "report": str(report)})
        # After each turn, so that a long run has its first tables on disk early.
        if not any(other is paper_run and later.turn == exhibit.turn for other, later in steps[place:]):
            write_report(Results(Archive(Store(folder)), paper_run.paper, paper_run.scale), report)
    return list(records.values()), failures


def _plan(steps: Sequence[tuple[PaperRun, Exhibit]]) -> tuple[list[PlannedJob], list[Failure]]:
    records, failures = [], []
    for paper_run in {paper_run.paper.name: paper_run for paper_run, _ in steps}.values():
        jobs = (job for owner, exhibit in steps if owner is paper_run for job in exhibit.jobs(paper_run.scale))
        for group in grouped(jobs, lambda job: job.dataset):
            try:
                records += planned_records(paper_run, group)
            except UserError as error:
                failures.append(Failure(f"{paper_run.paper.name} on {group[0].dataset}", error))
    return records, failures


def _folder_name(paper_run: PaperRun) -> str:
    """A trial must not overwrite the report of the real thing."""
    scale = paper_run.scale
    size = "" if scale.n == paper_run.paper.images[scale.profile] else f"-n{scale.n}"
    return scale.profile + size + (f"-variant-{digest(scale.settings)[:8]}" if scale.settings else "")
