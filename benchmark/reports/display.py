"""The records of a command in each format."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from html import escape
from typing import NamedTuple

from rvbench.core.radius import format_eps
from rvbench.reports import by_radius, listings, transfers
from rvbench.reports.labels import Record
from rvbench.reports.latex import tabular
from rvbench.reports.listings import Records
from rvbench.reports.remarks import latex_warnings, remark_lines
from rvbench.reports.spreadsheets import csv_of, csv_row
from rvbench.reports.tables import Table, one_line

_LISTS = ("query_curve", "queries_used", "radius")  # too long for a cell


class Kind(NamedTuple):
    tables: Callable[[Records], Iterable[Table]]
    for_paper: Callable[[Records], Iterable[Table]]
    csv_records: Callable[[Records], Iterable[Record]] = iter


def _with_curves(records: Records) -> Iterator[Record]:
    for record in records:
        curve = {f"robust_accuracy.{format_eps(point['eps'])}": point["robust_accuracy"] for point in record["curve"]}
        scalars = {name: value for name, value in record.items() if name not in ("curve", "distance")}
        yield scalars | {"not_found": record["distance"].count(None)} | curve


def _flat_runs(records: Records) -> Iterator[Record]:
    for record in listings.by_class(records) or records:
        curve = {f"success_rate.{each['queries']}": each["success_rate"] for each in record.get("query_curve", ())}
        yield {name: value for name, value in record.items() if name not in _LISTS} | curve


def _transfer(success_rate: bool) -> Kind:
    return Kind(
        partial(transfers.matrices, success_rate=success_rate),
        partial(transfers.averages_and_matrices, success_rate=success_rate),
        partial(transfers.by_pair, success_rate=success_rate),
    )


_RUNS = Kind(listings.runs, by_radius.runs, _flat_runs)

# By the command that returns them.
KINDS = {
    "run": _RUNS,
    "audit": _RUNS,
    "train": Kind(listings.trainings, by_radius.trainings),
    "transfer": _transfer(success_rate=False),
    "detect": Kind(listings.detections, by_radius.detections),
    "certify": Kind(listings.certificates, by_radius.runs, _flat_runs),
    "distances": Kind(listings.distances, by_radius.distances, _with_curves),
    "corruptions": Kind(listings.corruptions, listings.corruptions),
    "leaderboard": Kind(listings.leaderboard, by_radius.leaderboard),
    "compare": Kind(listings.comparisons, by_radius.comparisons),
}


def kind_of(command: str, *, dry_run: bool = False, success_rate: bool = False) -> Kind | None:
    """None for a command whose records have no table."""
    if dry_run:
        return Kind(listings.plan, listings.plan)
    return _transfer(success_rate) if success_rate else KINDS.get(command)


def text_of(kind: Kind | None, records: Records, table_format: str = "markdown") -> str:
    """LaTeX and CSV have the warnings in them. A caption is a comment in LaTeX, for use in the user's own."""
    if not kind or not records:
        return ""
    if table_format == "csv":
        return csv_of(list(map(csv_row, kind.csv_records(records))))
    if table_format == "latex":
        tables = (f"% {one_line(table.caption)}\n{tabular(table)}" for table in kind.for_paper(records))
        return "\n\n\\medskip\n".join(tables) + latex_warnings(records)
    return "\n\n".join(table.markdown() for table in kind.tables(records))


def html_of(kind: Kind | None, records: Records) -> str | None:
    if not kind or not records:
        return None
    return "".join(table.html() for table in kind.tables(records)) + html_list(remark_lines(records))


def html_list(lines: Iterable[str]) -> str:
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    return items and f"<ul>{items}</ul>"
