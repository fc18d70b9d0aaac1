"""A table of text as Markdown, LaTeX, CSV or HTML. Whatever a user named stays text in each."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from tabulate import tabulate

from rvbench.records.frames import to_frame
from rvbench.records.ranking import warnings_beside
from rvbench.reports.latex import latex_table, one_line

# An underscore between letters, and a bracket that opens no link, are plain text in Markdown already.
_MARKDOWN = re.compile(r"[\\`*|<>~$&]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])")


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(lambda match: {"<": "&lt;", ">": "&gt;"}.get(match[0], "\\" + match[0]), one_line(text))


def csv_text(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running the cell as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[+-]?[\d.]*", text)
    return f"'{text}" if is_formula else text


def _doubts(record: Mapping[str, Any]) -> dict[str, str]:
    codes, messages = (dict.fromkeys(each[part] for each in warnings_beside(record)) for part in ("code", "message"))
    return {"warnings": ", ".join(codes), "warning_messages": csv_text(one_line(" ".join(messages)))}


@dataclass(frozen=True)
class Table:
    caption: str
    header: list[str]
    rows: list[list[str]]
    records: Sequence[Mapping[str, Any]] = ()  # one for each row; a CSV ends with their numbers and warnings
    labels: int = 1  # the first columns, which say what a row is

    def render(self, table_format: str = "markdown") -> str:
        return {"markdown": self.markdown, "latex": self.latex, "csv": self.csv}[table_format]()

    def markdown(self) -> str:
        header, *rows = (list(map(markdown_text, row)) for row in [self.header, *self.rows])
        return f"{markdown_text(self.caption)}\n\n{tabulate(rows, header, 'github', disable_numparse=True)}"

    def csv(self) -> str:
        from pandas import DataFrame

        texts = DataFrame([list(map(csv_text, row)) for row in self.rows], columns=list(map(csv_text, self.header)))
        numbers = to_frame(self.records).select_dtypes("number").drop(columns=self.header, errors="ignore")
        doubts = DataFrame([_doubts(record) for record in self.records if "warnings" in record])
        doubts = doubts.drop(columns=self.header, errors="ignore")
        return texts.join(numbers).join(doubts).to_csv(index=False, lineterminator="\n").rstrip("\n")

    def latex(self) -> str:
        """The caption is a comment, since the table goes into an environment of the user's. Times are left out."""
        kept = [index for index, name in enumerate(self.header) if name not in ("seconds", "weights") or not index]
        header, *rows = ([row[index] for index in kept] for row in [self.header, *self.rows])
        return f"% {one_line(self.caption)}\n{latex_table(header, rows, self.labels)}"

    def html(self) -> str:
        return f"<p>{escape(self.caption)}</p>{tabulate(self.rows, self.header, 'html', disable_numparse=True)}"


def percent(accuracy: float, interval: Sequence[float] | None = None) -> str:
    bounds = f" [{100 * interval[0]:z.1f}, {100 * interval[1]:z.1f}]" if interval else ""
    return f"{100 * accuracy:z.1f}{bounds}"
