"""The leaderboard as one HTML file that loads nothing else. Its parts are in the folder page/."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from rvbench.core.outputs import write_output
from rvbench.core.privacy import without_paths
from rvbench.core.radius import format_eps
from rvbench.papers.claims import claims_at
from rvbench.papers.experiment import load_papers
from rvbench.papers.results import Archive, Results
from rvbench.records.ranking import STRONG_ATTACKS
from rvbench.records.schema import Json, RankedRow
from rvbench.records.store import Store
from rvbench.reports.page.boards import page_boards
from rvbench.reports.page.models import ModelFacts
from rvbench.reports.papers import claims_section
from rvbench.reports.tables import percent

GLOSSARY = Path(__file__).with_name("page") / "glossary.toml"
TEMPLATE = Path(__file__).with_name("leaderboard.html")

ROWS_AT_ONCE = 100  # a browser takes seconds to lay out thousands of rows


def read_glossary() -> Json:
    return tomllib.loads(GLOSSARY.read_text(encoding="utf-8"))


def write_page(rows: Sequence[RankedRow], store: Store, path: Path) -> None:
    """With no rows, the page says how to make some."""
    archive, papers = Archive(store), load_papers("all")
    glossary = read_glossary()
    results = [Results(archive, paper, scale) for paper in papers for scale in archive.scales(paper)]
    results = list(filter(_has_records, results))
    environment = Environment(
        loader=FileSystemLoader(TEMPLATE.parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_public,
    )
    environment.filters |= {"percent": percent, "radius": format_eps}
    environment.globals |= {"glossary": glossary, "strong_attacks": sorted(STRONG_ATTACKS, reverse=True)}
    environment.globals |= {"rows_at_once": ROWS_AT_ONCE, "command": _command}
    page = environment.get_template(TEMPLATE.name).render(
        boards=page_boards(rows, archive, ModelFacts(rows, papers, results, glossary["defenses"])),
        claims=[(each.paper.title, claims_section(each)) for each in results if claims_at(each)],
    )
    with write_output(path) as file:
        file.write(page.encode(errors="backslashreplace"))


def _has_records(results: Results) -> bool:
    """A variant that was given a path is found only with the whole path, which the store does not keep."""
    return any(results.record(job) for each in results.paper.exhibits.values() for job in each.jobs(results.scale))


def _public(value: object) -> object:
    """An older store holds whole paths."""
    return without_paths(value) if type(value) is str else value


def _command(text: str) -> Markup:
    """Each flag gets an element of its own, or else a line could break between its hyphens."""
    marked = re.sub(r"(?<= )--[a-z-]+(?= )", r"<span>\g<0></span>", str(escape(without_paths(text))))
    return Markup(f'<code class="command">{marked}</code>')
