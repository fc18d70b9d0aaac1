"""The leaderboard as one HTML file that loads nothing else."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from rvbench.core.files import atomic_write
from rvbench.papers.experiment import load_papers
from rvbench.papers.results import Archive, Results
from rvbench.records.ranking import board_of
from rvbench.records.schema import Json, RankedRow
from rvbench.records.store import Store
from rvbench.records.summaries import defense_label
from rvbench.reports.papers import claims_section
from rvbench.reports.row_commands import RowCommands
from rvbench.reports.runs import threat_label
from rvbench.reports.tables import percent

TEMPLATE = Path(__file__).with_name("leaderboard.html")


def write_page(rows: Sequence[RankedRow], store: Store, path: Path) -> None:
    archive = Archive(store)
    commands = RowCommands(archive)
    boards = [_board(list(board), commands) for _, board in groupby(rows, board_of)]
    claims = [
        (paper.title, claims_section(Results(archive, paper, scale)))
        for paper in load_papers("all")
        for scale in archive.scales(paper)
    ]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["percent"] = percent
    page = environment.from_string(TEMPLATE.read_text(encoding="utf-8")).render(boards=boards, claims=claims)
    with atomic_write(path) as file:
        file.write(page.encode(errors="backslashreplace"))


def _board(rows: list[RankedRow], commands: RowCommands) -> Json:
    namesakes = Counter(map(defense_label, rows))
    for_page = [
        dict(row)
        | {"label": defense_label(row) + (f"@{row['model']}" if namesakes[defense_label(row)] > 1 else "")}
        | {"commands": commands(row)}
        for row in rows
    ]
    return {**rows[0], "threat": threat_label(rows[0]), "rows": for_page}
