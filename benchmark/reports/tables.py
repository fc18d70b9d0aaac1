"""A table of text as Markdown, LaTeX or CSV. Whatever a user named stays text in each."""

import csv
import io
import re
from dataclasses import dataclass

from tabulate import tabulate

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

    def render(self, table_format: str = "markdown") -> str:
        if table_format == "csv":
            output = io.StringIO()
            csv.writer(output, lineterminator="\n").writerows(map(csv_text, row) for row in [self.header, *self.rows])
            return output.getvalue().rstrip("\n")
        escape = latex_text if table_format == "latex" else markdown_text
        header, *rows = ([escape(cell) for cell in row] for row in [self.header, *self.rows])
        if table_format == "markdown":
            return f"{escape(self.caption)}\n\n{tabulate(rows, header, 'github', disable_numparse=True)}"
        lines = [" & ".join(row) + r" \\" for row in [header, *rows]]
        opening = [f"% {_one_line(self.caption)}", rf"\begin{{tabular}}{{{'l' * len(header)}}}", r"\toprule"]
        return "\n".join([*opening, lines[0], r"\midrule", *lines[1:], r"\bottomrule", r"\end{tabular}"])


def percent(accuracy: float, interval: list[float] | None = None) -> str:
    bounds = f" [{100 * interval[0]:.1f}, {100 * interval[1]:.1f}]" if interval else ""
    return f"{100 * accuracy:.1f}{bounds}"
