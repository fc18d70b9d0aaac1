"""Plots for one column of a paper. Lines differ in marker and dashes too, so that they can be told apart in grey."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rvbench.core.outputs import write_output
from rvbench.core.radius import format_eps

COLUMN = 3.3  # inches

_SIZES = {"font.size": 8, "axes.titlesize": 7, "legend.fontsize": 7, "xtick.labelsize": 7, "ytick.labelsize": 7}
_COLOURS = ("#000000", "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "os^Dv<>PX*"
_DASHES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (2, 3)))


def plain(text: str) -> str:
    """Matplotlib reads dollars as mathematics, and hides legend entries that start with an underscore."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def wrapped(text: str, width: int) -> str:
    return plain("\n".join(textwrap.fill(line, width) for line in text.splitlines()))


def save_figure(figure: Figure, path: Path, dpi: int = 150) -> None:
    with rc_context({"pdf.fonttype": 42}), write_output(path) as file:  # publishers refuse Type 3 fonts
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=dpi)


def line_style(index: int, dashes: int | None = None) -> dict[str, Any]:
    """Markers are hollow, so that one does not hide another."""
    look = {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)], "mfc": "none"}
    return look | {"linestyle": _DASHES[(index if dashes is None else dashes) % len(_DASHES)], "ms": 4, "lw": 1}


@contextmanager
def column_figure(path: Path, title: str, height: float) -> Iterator[Figure]:
    with rc_context(_SIZES):  # type: ignore[arg-type]
        figure = Figure((COLUMN, height), layout="constrained")
        figure.suptitle(wrapped(title, 56), fontsize=7)
        yield figure
        save_figure(figure, path, dpi=300)


@contextmanager
def curve_axes(path: Path, title: str, xlabel: str, ylabel: str) -> Iterator[Axes]:
    """For percentages. The figure grows to hold its legend, which stands below it."""
    with column_figure(path, title, 2.3) as figure:
        axes = figure.subplots()
        yield axes
        axes.set(xlabel=xlabel, ylabel=ylabel, ylim=(-2, 102))
        axes.grid(alpha=0.3, linewidth=0.5)
        lines, labels = axes.get_legend_handles_labels()
        columns = max(1, min(3, 52 // (max(map(len, labels)) + 8)))
        labels = [textwrap.fill(label, 46) for label in labels]
        figure.set_figheight(2.4 + 0.15 * np.ceil(sum(label.count("\n") + 1 for label in labels) / columns))
        figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False, handlelength=3)


def mark_radii(axes: Axes, radii: Sequence[float]) -> None:
    """Each radius gets a tick, and a label where there is room. Labels are turned if they would touch."""
    radii = sorted(set(radii))
    span, named = radii[-1] - radii[0], radii[:1]
    for eps in radii:
        if eps - named[-1] > 0.045 * span:  # the height of a line of text
            named.append(eps)
    labels = [text if len(text := format_eps(eps)) < 11 else f"{eps:.3g}" for eps in named]
    is_crowded = len(named) > 1 and np.diff(named).min() < 0.028 * max(map(len, labels)) * span
    axes.set_xticks(named, labels, rotation=90 if is_crowded else 0)
    axes.set_xticks(radii, minor=True)


def add_band(axes: Axes, x: Any, low: Any, high: Any, style: dict[str, Any], **options: Any) -> None:
    axes.fill_between(x, low, high, color=style["color"], alpha=0.1, linewidth=0, **options)


def add_curve(
    axes: Axes, points: Mapping[Any, Sequence[float]], style: dict[str, Any], *, steps: bool = False, band: bool = True
) -> None:
    """`points` has the share and the two ends of its interval at each x."""
    x = sorted(points)
    share, low, high = 100 * np.array([points[each] for each in x]).T
    if steps:
        style = style | {"drawstyle": "steps-post", "markevery": 0.15}
    axes.plot(x, share, **style)
    if band:
        add_band(axes, x, low, high, style, step="post" if steps else None)


class Bar(NamedTuple):
    labels: tuple[str, ...]
    share: float
    interval: Sequence[float]


def plot_bars(bars: Sequence[Bar], path: Path, title: str, xlabel: str) -> None:
    """The parts of a label that all bars share go into the title."""
    columns = list(zip(*(bar.labels for bar in bars), strict=True))
    varied = [column for column in columns if len(set(column)) > 1] or columns[:1]
    labels = [wrapped(", ".join(parts), 24) for parts in zip(*varied, strict=True)]
    title = f"{', '.join(column[0] for column in columns if column not in varied)}\n{title}".lstrip()
    height = 0.9 + len(bars) * (0.06 + 0.12 * max(label.count("\n") + 1 for label in labels))
    with column_figure(path, title, height) as figure:
        axes, shares = figure.subplots(), 100 * np.array([bar.share for bar in bars])
        errors = np.abs(100 * np.array([bar.interval for bar in bars]).T - shares)
        axes.barh(range(len(bars)), shares, 0.6, xerr=errors, color="0.7", error_kw={"lw": 0.8, "capsize": 2})
        axes.set_yticks(range(len(bars)), labels)
        axes.set(xlim=(0, 100), ylim=(len(bars) - 0.5, -0.5), axisbelow=True)
        figure.supxlabel(xlabel, fontsize=8)
        axes.grid(axis="x", alpha=0.3, linewidth=0.5)
