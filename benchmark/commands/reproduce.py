from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rvbench.commands.run import PartlyFailed
from rvbench.commands.setup import Location, Setup
from rvbench.commands.tables import DEFAULT_PROFILE, DEFAULT_RESULTS, write_report
from rvbench.core.errors import UserError
from rvbench.core.keys import digest
from rvbench.core.progress import say
from rvbench.evaluation.plan import Failure
from rvbench.papers.experiment import Exhibit, chosen_exhibits, load_papers
from rvbench.papers.measuring import Measuring, grouped
from rvbench.papers.planning import planned_records
from rvbench.papers.results import Archive, Results
from rvbench.papers.workbench import Workbench
from rvbench.records.store import Record, Store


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
    **options: Any,
) -> list[Record]:
    """Train and evaluate what a paper's tables and figures need, and write them under `results`/reports.

    Each record names a paper, its scale and the folder of its report. With `dry_run` they describe the plan instead.
    """
    papers, options = load_papers(paper), {**options, "results": results}
    Setup(**options).where  # noqa: B018 (refuses a wrong device or number of workers once, and at once)
    benches = {each.name: Workbench(each, each.scale(profile, n, settings), options) for each in papers}
    chosen = sorted(chosen_exhibits(papers, table, figure), key=lambda pair: pair[1].turn)
    steps = [(benches[owner.name], exhibit) for owner, exhibit in chosen]
    for bench, exhibit in steps:
        bench.check(exhibit.jobs(bench.scale))
    records, failures = _plan(steps) if dry_run else _run(steps, Path(results).expanduser())
    if failures:
        raise PartlyFailed(failures, records)
    return records


def _run(steps: Sequence[tuple[Workbench, Exhibit]], folder: Path) -> tuple[list[Record], list[Failure]]:
    records, failures = {}, []
    for place, (bench, exhibit) in enumerate(steps, 1):
        name, report = bench.paper.name, folder / "reports" / _folder_name(bench)
        say(f"[{place}/{len(steps)}] {name} {exhibit.name}: {exhibit.title} ({bench.scale})")
        failed = Measuring(bench, exhibit).run()
        for failure in failed:
            say(f"Failed: {failure}")
        failures += failed
        records[name] = {"paper": name, **asdict(bench.scale), "report": str(report)}
        # After each turn, so that a long run has its first tables on disk early.
        if not any(other is bench and later.turn == exhibit.turn for other, later in steps[place:]):
            write_report(Results(Archive(Store(folder)), bench.paper, bench.scale), report)
    return list(records.values()), failures


def _plan(steps: Sequence[tuple[Workbench, Exhibit]]) -> tuple[list[Record], list[Failure]]:
    records, failures = [], []
    for bench in {bench.paper.name: bench for bench, _ in steps}.values():
        jobs = (job for owner, exhibit in steps if owner is bench for job in exhibit.jobs(bench.scale))
        for group in grouped(jobs, lambda job: job.dataset):
            try:
                records += planned_records(bench, group)
            except UserError as error:
                failures.append(Failure(f"{bench.paper.name} on {group[0].dataset}", error))
    return records, failures


def _folder_name(bench: Workbench) -> str:
    """A trial must not overwrite the report of the real thing."""
    scale = bench.scale
    size = "" if scale.n == bench.paper.images[scale.profile] else f"-n{scale.n}"
    return scale.profile + size + (f"-variant-{digest(scale.settings)[:8]}" if scale.settings else "")
