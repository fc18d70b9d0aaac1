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
from rvbench.papers.experiment import Paper, load_papers
from rvbench.papers.results import Archive, Results
from rvbench.records.ranking import STRONG_ATTACKS, weakening_changes
from rvbench.records.schema import Json, RankedRow
from rvbench.records.store import Store
from rvbench.records.summaries import attack_version, changes_label
from rvbench.reports.page.boards import page_boards
from rvbench.reports.page.models import ModelFacts
from rvbench.reports.tables import percent
from rvbench.reports.verdicts import Judged, grounds, headline, judged_claims

GLOSSARY = Path(__file__).with_name("page") / "glossary.toml"
TEMPLATE = Path(__file__).with_name("leaderboard.html")

ROWS_AT_ONCE = 100  # a browser takes seconds to lay out thousands of rows


def read_glossary() -> Json:
    return tomllib.loads(GLOSSARY.read_text(encoding="utf-8"))


def write_page(rows: Sequence[RankedRow], store: Store, path: Path) -> None:
    """With no rows, the page says how to make some."""
    archive, papers = Archive(store), load_papers("all")
    glossary = read_glossary()
    claims = [(paper, scales) for paper in papers if (scales := _judged_scales(archive, paper))]
    environment = Environment(
        loader=FileSystemLoader(TEMPLATE.parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_public,
    )
    environment.filters |= {"percent": percent, "radius": format_eps, "weakening_changes": weakening_changes}
    environment.filters |= {"attack_version": attack_version}
    environment.globals |= {"glossary": glossary, "strong_attacks": sorted(STRONG_ATTACKS, reverse=True)}
    environment.globals |= {"rows_at_once": ROWS_AT_ONCE, "command": _command, "setting": _setting}
    environment.globals |= {"grounds": grounds, "headline": headline}
    boards = page_boards(rows, archive, ModelFacts(papers, glossary["defenses"]))
    page = environment.get_template(TEMPLATE.name).render(boards=boards, papers=claims)
    with write_output(path) as file:
        file.write(page.encode(errors="backslashreplace"))


def _judged_scales(archive: Archive, paper: Paper) -> list[tuple[Results, list[Judged]]]:
    """The claims that have been run at each scale. The best scale comes first, and variants last."""
    scales = [Results(archive, paper, each) for each in sorted(archive.scales(paper), key=lambda s: bool(s.settings))]
    judged = [(results, [each for each in judged_claims(results) if each.has_run]) for results in scales]
    return [(results, claims) for results, claims in judged if claims]


def _setting(name: str, value: object) -> str:
    typed = changes_label({name: value})
    return f"{name}={value:.4g}" if isinstance(value, float) and "/" not in typed else typed


def _public(value: object) -> object:
    """An older store holds whole paths."""
    return without_paths(value) if type(value) is str else value


def _command(text: str) -> Markup:
    """Each flag gets an element of its own, or else a line could break between its hyphens."""
    marked = re.sub(r"(?<= )--[a-z-]+(?= )", r"<span>\g<0></span>", str(escape(without_paths(text))))
    return Markup(f'<div class="typed"><code class="command">{marked}</code><button class="copy">Copy</button></div>')
