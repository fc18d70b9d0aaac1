"""Text and tables in LaTeX. A table needs booktabs, and graphicx to shrink it where it is wider than the line."""

import re
import textwrap
import unicodedata
from collections.abc import Sequence

from rvbench.reports.tables import Cell, Number, Table, one_line

_ESCAPES = {char: "\\" + char for char in "&%$#_{}"} | {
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

# pdfLaTeX stops at these characters unless they are given as mathematics.
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
_GREEK += " Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
_MATHEMATICS = {
    unicodedata.lookup(f"GREEK {'SMALL' if name.islower() else 'CAPITAL'} LETTER {name.replace('mbd', 'md')}"): "\\"
    + name
    for name in _GREEK.split()
}
ELL = "\N{SCRIPT SMALL L}"
_MATHEMATICS |= {ELL: r"\ell", "∞": r"\infty", "≤": r"\leq", "≥": r"\geq", "≈": r"\approx", "\N{MINUS SIGN}": "-"}
_MATHEMATICS |= {chr(ord("₀") + digit): f"_{digit}" for digit in range(10)}
_ESCAPES |= {char: f"${command}$" for char, command in _MATHEMATICS.items()}

_SHRUNK = r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
_MOST_BESIDE = 4  # with more columns of intervals than this, they go below their figures
_TEXT_WIDTH, _HEADING_WIDTH = 28, 14  # characters in a line


def latex_text(text: str) -> str:
    escaped = re.sub("-(?=-)", "-{}", "".join(_ESCAPES.get(char, char) for char in one_line(text)))
    return escaped.replace(r"$\ell$$\infty$", r"$\ell_\infty$").replace(r"$\ell$$_", r"$\ell_")


def tabular(table: Table) -> str:
    """An interval beside its figure has a column of its own, so that the figures stay aligned."""
    columns = list(zip(*table.rows, strict=True))
    numbers = [[cell for cell in column if isinstance(cell, Number)] for column in columns]
    has_more = [any(cell.interval or cell.aside for cell in column) for column in numbers]
    splits = [each and sum(has_more) <= _MOST_BESIDE for each in has_more]
    layout = [r"r@{\ }l" if split else "r" if column else "l" for split, column in zip(splits, numbers, strict=True)]
    header = [_heading(*each) for each in zip(table.header, layout, strict=True)]
    rows = [[_cell(*each) for each in zip(row, splits, strict=True)] for row in table.rows]
    heading, *lines = (" & ".join(row) + r" \\" for row in [header, *rows])
    lines = [line + r"\addlinespace" * (r"\begin{tabular}" in line) for line in lines]  # after a row of several lines
    start = _SHRUNK + r"{\begin{tabular}{" + "".join(layout) + "}"
    return "\n".join([start, r"\toprule", heading, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}}"])


def _heading(text: str, layout: str) -> str:
    lines = textwrap.wrap(one_line(text), _HEADING_WIDTH, break_long_words=False, break_on_hyphens=False)
    heading = _stacked(list(map(latex_text, lines)), layout[0], "b")
    return rf"\multicolumn{{2}}{{c}}{{{heading}}}" if len(layout) > 1 else heading


def _cell(cell: Cell, is_split: bool) -> str:
    if isinstance(cell, str):
        return _stacked(list(map(latex_text, textwrap.wrap(one_line(cell), _TEXT_WIDTH))), "l", "t") + " &" * is_split
    small = [rf"{{\scriptsize {_signed(text)}}}" for text in (cell.interval, cell.aside) if text]
    value = _signed(cell.value)
    return f"{value} & {' '.join(small)}" if is_split else _stacked([value, *small], "r", "t")


def _signed(text: str) -> str:
    return re.sub(r"(?<!e)-", "$-$", text).replace("inf", r"$\infty$")


def _stacked(lines: Sequence[str], side: str, anchor: str) -> str:
    text = r"\\".join(lines)
    return rf"\begin{{tabular}}[{anchor}]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}" if len(lines) > 1 else text
