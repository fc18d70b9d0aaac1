from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from rvbench.api.keywords import public
from rvbench.core.errors import UserError
from rvbench.core.files import in_clone
from rvbench.core.privacy import without_paths
from rvbench.core.progress import say
from rvbench.defaults import DEFAULT_PAPER_PROFILE, DEFAULT_RESULTS
from rvbench.options import Location, Options
from rvbench.papers.experiment import Paper, chosen_exhibits, load_papers
from rvbench.papers.results import ENTRIES, Archive, Results
from rvbench.records.store import Store
from rvbench.reports.papers import FORMATS, paper_sections, render, require_room_for_report, write_report


@public("paper")
def tables(options: Options) -> str:
    """A paper's tables and claims, from stored results alone."""
    table, profile, n, settings = options["table"], options["profile"], options["n"], options["settings"]
    results, output, table_format = options["results"], options["output"], options["table_format"]
    papers, sections = load_papers(options["paper"]), []
    if not results and not Path(DEFAULT_RESULTS, ENTRIES).is_dir():
        say(f"{DEFAULT_RESULTS} has no results of the papers, so these are the ones that come with rvbench.")
        if not (results := in_clone("results")):
            is_whole = not (table or n or settings or output)
            return _packaged_reports(papers, profile, table_format, is_whole=is_whole)
    archive = Archive(Store(_folder(results or DEFAULT_RESULTS)))
    chosen, reports = chosen_exhibits(papers, table, ()), []
    for each in papers:
        if exhibits := [exhibit for owner, exhibit in chosen if owner is each]:
            found = stored_results(archive, each, profile, n, settings)
            sections += paper_sections(found, exhibits if table else None)
            if output:
                require_room_for_report(each, found.scale, Path(output))
                reports.append((found, Path(output)))
    for report in reports:
        write_report(*report)
    return render(sections, table_format)


def stored_results(
    archive: Archive,
    paper: Paper,
    profile: str | None = None,
    n: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Results:
    """At the best stored scale that agrees with what is given. A variant is shown only when asked for."""
    asked, stored = paper.scale(profile or DEFAULT_PAPER_PROFILE, n, settings), archive.scales(paper)
    alike = [each for each in stored if without_paths(each.settings) == without_paths(asked.settings)]
    fitting = [each for each in alike if profile in (None, each.profile) and n in (None, each.n)]
    scale = replace(fitting[0], settings=asked.settings) if fitting else asked
    if others := [str(each) for each in stored if str(each) != str(scale)]:
        say(f"Showing {paper.name} at {scale}. With --profile, --n and --set there is also: {'; '.join(others)}.")
    return Results(archive, paper, scale)


def _folder(results: Location) -> Path:
    folder = Path(results).expanduser()
    if folder.is_file():
        raise UserError(f"--results takes a folder, but {results} is a file.")
    return folder


def _packaged_reports(papers: Sequence[Paper], profile: str | None, table_format: str, *, is_whole: bool) -> str:
    """Without a clone there are no records, but only the reports that were made of them."""
    folder, texts = files("rvbench.results") / "reports", []
    for paper in papers:
        name = f"{paper.name}.{FORMATS[table_format]}"
        profiles = [each for each in ("medium", "small", "gpu") if (folder / each / name).is_file()]  # gpu is a variant
        if not is_whole or profile not in (None, *profiles):
            raise UserError(
                f"The package has only the whole reports of {paper.name} at {', '.join(profiles)}. For anything else, "
                "give --results a store, such as the folder results in a clone of rvbench."
            )
        texts.append((folder / (profile or profiles[0]) / name).read_text(encoding="utf-8").rstrip("\n"))
    if table_format == "csv":  # one header
        return "\n".join([texts[0], *(text.partition("\n")[2] for text in texts[1:])])
    return "\n\n".join(texts)
