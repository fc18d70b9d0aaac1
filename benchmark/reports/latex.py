"""Tables in LaTeX that need only booktabs, and that fit the text width of the article class."""

import re
import string
import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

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

_NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e-?\d+)?|inf)(?: (\[[-\d., einf]+\]))?")

WIDTH = 330  # points: the article class's line, less the indent of a paragraph


def one_line(text: str) -> str:
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def latex_text(text: str) -> str:
    escaped = "".join(_ESCAPES.get(char, char) for char in one_line(text))
    return escaped.replace(r"$\ell$$\infty$", r"$\ell_\infty$").replace(r"$\ell$$_", r"$\ell_")


@dataclass(frozen=True)
class _Style:
    size: str
    scale: float  # of its letters, against those of 10 points
    gap: int  # points on each side of a column
    wrap: int  # characters in a line of text
    intervals: Literal["beside", "below", "left out"]


_STYLES = (
    _Style("", 1.0, 6, 36, "beside"),
    _Style(r"\small", 0.93, 4, 28, "beside"),
    _Style(r"\small", 0.93, 4, 22, "below"),
    _Style(r"\footnotesize", 0.85, 3, 16, "below"),
    _Style(r"\small", 0.93, 4, 22, "left out"),
    _Style(r"\footnotesize", 0.85, 3, 16, "left out"),
)
_INTERVAL_SCALE = 0.8


_POINTS = dict.fromkeys(string.ascii_lowercase, 5.6) | dict.fromkeys(string.ascii_uppercase, 7.8)
_POINTS |= dict.fromkeys(string.digits + "/_", 5.0) | dict.fromkeys(".,:[]il", 2.8) | dict.fromkeys(" ()fjrst", 4.0)
_POINTS |= {"m": 8.4, "w": 7.3, "M": 9.2, "W": 10.3, ELL: 4.2}


def _points(text: str) -> float:
    """A little more than its width in Computer Modern at 10 points."""
    return sum(_POINTS.get(char, 8.4) for char in text)


@dataclass(frozen=True)
class _Column:
    header: str
    cells: list[tuple[str, str]]  # each text or figure, with its interval
    is_numeric: bool
    style: _Style

    @classmethod
    def of(cls, header: str, texts: Sequence[str], style: _Style, *, is_label: bool) -> "_Column":
        numbers = [None if is_label else _NUMBER.fullmatch(text) for text in texts]
        cells = [
            (found[1], found[2] or "") if found else (text, "") for found, text in zip(numbers, texts, strict=True)
        ]
        if style.intervals == "left out":
            cells = [(text, "") for text, _ in cells]
        return cls(header, cells, any(numbers), style)

    @property
    def is_split(self) -> bool:
        """Intervals beside their figures get a column of their own, so that the figures stay aligned."""
        return self.style.intervals == "beside" and any(interval for _, interval in self.cells)

    @property
    def layout(self) -> str:
        return r"r@{\ }l" if self.is_split else "r" if self.is_numeric else "l"

    @property
    def width(self) -> float:
        def widest(texts: Sequence[str]) -> float:
            return self.style.scale * max((_points(line) for text in texts for line in self._lines(text)), default=0)

        figures = widest([text for text, _ in self.cells])
        intervals = _INTERVAL_SCALE * max(_points(interval) for _, interval in self.cells)
        body = figures + 4 + intervals if self.is_split else max(figures, intervals)
        return max(body, widest([self.header]))

    def heading(self) -> str:
        text = self._block(self.header, "b")
        return rf"\multicolumn{{2}}{{c}}{{{text}}}" if self.is_split else text

    def cell(self, row: int) -> str:
        text = self.cells[row][0]
        figure = self._signed(text) if self.is_numeric and _NUMBER.fullmatch(text) else self._block(text, "t")
        return f"{figure} & {self.interval(row)}" if self.is_split else figure

    def interval(self, row: int) -> str:
        return rf"{{\scriptsize {self._signed(interval)}}}" if (interval := self.cells[row][1]) else ""

    def _signed(self, text: str) -> str:
        return re.sub(r"(?<!e)-", "$-$", text).replace("inf", r"$\infty$")

    def _lines(self, text: str) -> list[str]:
        is_tight = self.is_numeric and text == self.header and self.style is _STYLES[-1]
        most = 7 if is_tight else 14 if self.is_numeric else self.style.wrap
        lines = textwrap.wrap(one_line(text), most, break_long_words=False)
        return [part for line in lines for part in textwrap.wrap(line, self.style.wrap + 4)]

    def _block(self, text: str, anchor: str) -> str:
        lines = list(map(latex_text, self._lines(text)))
        if len(lines) < 2:
            return "".join(lines)
        side = "r" if self.is_numeric else "l"
        return rf"\begin{{tabular}}[{anchor}]{{@{{}}{side}@{{}}}}" + r"\\".join(lines) + r"\end{tabular}"


def latex_table(header: Sequence[str], rows: Sequence[Sequence[str]], labels: int) -> str:
    """In the largest style that fits, or else in parts that each repeat the first `labels` columns."""
    texts = list(zip(*rows, strict=True))
    kept = [index for index, cells in enumerate(texts) if any(cells)]

    def columns_in(style: _Style) -> list[_Column]:
        return [_Column.of(header[index], texts[index], style, is_label=index < labels) for index in kept]

    for style in _STYLES:
        if _fits(columns := columns_in(style)):
            return _remark_on_intervals(rows) * (style.intervals == "left out") + _tabular(columns, style)
    style, count = _STYLES[3], sum(index < labels for index in kept)
    columns = columns_in(style)
    parts = [columns[: count + 1]]
    for column in columns[count + 1 :]:
        if _fits([*parts[-1], column]):
            parts[-1].append(column)
        else:
            parts.append([*columns[:count], column])
    return "\n\n\\medskip\n".join(_tabular(part, style) for part in parts)


def _remark_on_intervals(rows: Sequence[Sequence[str]]) -> str:
    numbers = [found for row in rows for text in row if (found := _NUMBER.fullmatch(text)) and found[2]]
    reaches = [abs(float(end) - float(found[1])) for found in numbers for end in found[2][1:-1].split(",")]
    return f"% The intervals did not fit. They reach at most {max(reaches):.3g} to either side.\n" if reaches else ""


def _fits(columns: Sequence[_Column]) -> bool:
    return sum(column.width + 2 * column.style.gap for column in columns) <= WIDTH


def _tabular(columns: Sequence[_Column], style: _Style) -> str:
    lines = []
    for row in range(len(columns[0].cells) if columns else 0):
        lines.append(" & ".join(column.cell(row) for column in columns) + r" \\")
        if style.intervals == "below" and any(intervals := [column.interval(row) for column in columns]):
            lines[-1] += "[-2pt]"
            lines.append(" & ".join(intervals) + r" \\")
    start = rf"\begin{{tabular}}{{{''.join(column.layout for column in columns) or 'l'}}}"
    heading = " & ".join(column.heading() for column in columns) + r" \\"
    tabular = "\n".join([start, r"\toprule", heading, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}"])
    return rf"{{{style.size}\setlength{{\tabcolsep}}{{{style.gap}pt}}%" + f"\n{tabular}}}" if style.size else tabular
