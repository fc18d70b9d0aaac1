"""A table of text and numbers, as Markdown or HTML. Whatever a user named stays text in each."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from tabulate import tabulate

DASH = "\N{EN DASH}"

# An underscore between letters, and a bracket that opens no link, are plain text in Markdown already.
_MARKDOWN = re.compile(r"[\\`*|<>~$&]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])")


@dataclass(frozen=True)
class Number:
    value: str
    interval: str = ""
    aside: str = ""  # such as the published figure

    def __str__(self) -> str:
        return " ".join(filter(None, [self.value, self.interval, self.aside]))


Cell = str | Number


def number(value: float, interval: Sequence[float] | None, form: str) -> Number:
    return Number(format(value, form), f"[{interval[0]:{form}}, {interval[1]:{form}}]" if interval else "")


def in_percent(share: float, interval: Sequence[float] | None = None) -> Number:
    return number(100 * share, [100 * end for end in interval or ()], "z.1f")


def percent(share: float, interval: Sequence[float] | None = None) -> str:
    return str(in_percent(share, interval))


def one_line(text: str) -> str:
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(lambda match: {"<": "&lt;", ">": "&gt;"}.get(match[0], "\\" + match[0]), one_line(text))


@dataclass(frozen=True)
class Table:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    @classmethod
    def of(cls, caption: str, rows: Sequence[Mapping[str, Cell]], missing: str = "") -> "Table":
        """From each row's cells by heading. A column that is empty in every row is left out."""
        headings = dict.fromkeys(heading for row in rows for heading in row)
        header = [heading for heading in headings if any(row.get(heading) for row in rows)]
        return cls(caption, header, [[row.get(heading, missing) for heading in header] for row in rows])

    def markdown(self) -> str:
        header, *rows = ([markdown_text(str(cell)) for cell in row] for row in [self.header, *self.rows])
        return f"{markdown_text(self.caption)}\n\n{tabulate(rows, header, 'github', disable_numparse=True)}"

    def html(self) -> str:
        rows = [list(map(str, row)) for row in self.rows]
        return f"<p>{escape(self.caption)}</p>{tabulate(rows, self.header, 'html', disable_numparse=True)}"


def pivot(caption: str, cells: Iterable[tuple[Mapping[str, Cell], str, Cell]], order: Sequence[str] = ()) -> Table:
    """Each cell comes with the labels of its row and the heading of its column. Columns in `order` come first."""
    rows: dict[tuple, dict[str, Cell]] = {}
    for labels, heading, cell in cells:
        rows.setdefault(tuple(labels.values()), {**labels, **dict.fromkeys(order, DASH)})[heading] = cell
    return Table.of(caption, list(rows.values()), DASH)
