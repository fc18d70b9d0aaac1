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


class Kind(NamedTuple):
    tables: Callable[[Records], Iterable[Table]]
    for_paper: Callable[[Records], Iterable[Table]]
    csv_records: Callable[[Records], Iterable[Record]] = iter


def _with_curves(records: Records) -> Iterator[Record]:
    for record in records:
        curve = {f"robust_accuracy.{format_eps(point['eps'])}": point["robust_accuracy"] for point in record["curve"]}
        scalars = {name: value for name, value in record.items() if name not in ("curve", "distance")}
        yield scalars | {"not_found": record["distance"].count(None)} | curve


def _kind(record: Record, success_rate: bool) -> Kind | None:
    """The first of these fields that the record has says what it is."""
    of_transfer = transfers.matrices, transfers.averages_and_matrices, transfers.by_pair
    kinds = {
        "job": Kind(listings.plan, listings.plan),
        "weights": Kind(listings.trainings, by_radius.trainings),
        "matrix": Kind(*(partial(each, success_rate=success_rate) for each in of_transfer)),  # type: ignore[arg-type]
        "detector": Kind(listings.detections, by_radius.detections),
        "median": Kind(listings.distances, by_radius.distances, _with_curves),
        "corruption": Kind(listings.corruptions, listings.corruptions),
        "first": Kind(listings.comparisons, by_radius.comparisons),
        "rank": Kind(listings.leaderboard, by_radius.leaderboard),
        "attack": Kind(listings.runs, by_radius.runs, lambda records: listings.by_class(records) or records),
        "certified_accuracy": Kind(listings.certificates, by_radius.runs),
    }
    return next((kind for field, kind in kinds.items() if field in record), None)


def text_of(records: Records, table_format: str, *, success_rate: bool = False) -> str:
    """LaTeX and CSV have the warnings in them. A caption is a comment in LaTeX, for use in the user's own."""
    if not records or not (kind := _kind(records[0], success_rate)):
        return ""
    if table_format == "csv":
        return csv_of(list(map(csv_row, kind.csv_records(records))))
    if table_format == "latex":
        tables = (f"% {one_line(table.caption)}\n{tabular(table)}" for table in kind.for_paper(records))
        return "\n\n\\medskip\n".join(tables) + latex_warnings(records)
    return "\n\n".join(table.markdown() for table in kind.tables(records))


def html_of(records: Records) -> str | None:
    if not records or not (kind := _kind(records[0], success_rate=False)):
        return None
    return "".join(table.html() for table in kind.tables(records)) + html_list(remark_lines(records))


def html_list(lines: Iterable[str]) -> str:
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    return items and f"<ul>{items}</ul>"
