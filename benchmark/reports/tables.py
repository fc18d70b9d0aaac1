"""A table of text as Markdown, LaTeX or CSV. Whatever a user named stays text in each."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from rvbench.records.frames import to_frame

_LATEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a row break, a bare bracket or star would be read as its option.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}

# An underscore between letters, and a bracket that opens no link, are plain text in Markdown already.
_MARKDOWN = re.compile(r"[\\`*|<>~$&]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])")


def _one_line(text: str) -> str:
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(lambda match: {"<": "&lt;", ">": "&gt;"}.get(match[0], "\\" + match[0]), _one_line(text))


def latex_text(text: str) -> str:
    return "".join(_LATEX.get(char, char) for char in _one_line(text))


def csv_text(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running the cell as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[+-]?[\d.]*", text)
    return f"'{text}" if is_formula else text


@dataclass(frozen=True)
class Table:
    caption: str
    header: list[str]
    rows: list[list[str]]
    records: Sequence[Mapping[str, Any]] = ()  # one for each row; a CSV ends with their numbers

    def render(self, table_format: str = "markdown") -> str:
        return {"markdown": self.markdown, "latex": self.latex, "csv": self.csv}[table_format]()

    def markdown(self) -> str:
        header, *rows = (list(map(markdown_text, row)) for row in [self.header, *self.rows])
        return f"{markdown_text(self.caption)}\n\n{tabulate(rows, header, 'github', disable_numparse=True)}"

    def csv(self) -> str:
        from pandas import DataFrame

        texts = DataFrame([list(map(csv_text, row)) for row in self.rows], columns=list(map(csv_text, self.header)))
        numbers = to_frame(self.records).select_dtypes("number").drop(columns=self.header, errors="ignore")
        return texts.join(numbers).to_csv(index=False, lineterminator="\n").rstrip("\n")

    def latex(self, *, narrow: bool = False) -> str:
        """It needs only booktabs. A narrow table has its caption above it, and breaks its cells into lines."""
        cell = self._stacked if narrow else latex_text
        header, *rows = (" & ".join(map(cell, row)) + r" \\" for row in [self.header, *self.rows])
        lines = [rf"\begin{{tabular}}{{{'l' * len(self.header)}}}", r"\toprule", header, r"\midrule", *rows]
        tabular = "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])
        if not narrow:
            return f"% {_one_line(self.caption)}\n{tabular}"
        caption = rf"\noindent {latex_text(self.caption)}\par\nopagebreak\smallskip\noindent"
        return f"{caption}\n" + rf"{{\scriptsize\setlength{{\tabcolsep}}{{3pt}}{tabular}}}\par\medskip"

    def _stacked(self, text: str) -> str:
        is_number = re.fullmatch(r"[\d.]+ \[.*\]", text)  # its interval goes below it
        lines = text.split(" ", 1) if is_number else textwrap.wrap(text, max(13, 110 // len(self.header) - 2))
        return r"\shortstack[l]{" + r"\\".join(map(latex_text, lines)) + r"\strut}"


def percent(accuracy: float, interval: list[float] | None = None) -> str:
    bounds = f" [{100 * interval[0]:.1f}, {100 * interval[1]:.1f}]" if interval else ""
    return f"{100 * accuracy:.1f}{bounds}"
