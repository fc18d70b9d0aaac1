"""What the papers' figures share. A paper's own drawings are in the module that has its name.

A drawing takes an empty figure, the results, the exhibit and what was observed, and returns a remark for the caption.
"""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from rvbench.papers.cells import TableCell
from rvbench.papers.results import Value
from rvbench.records.schema import Json

Observed = Sequence[tuple[TableCell, Json]]


def panels(figure: Figure, rows: int, columns: int, width: float, height: float) -> np.ndarray:
    figure.set_size_inches(max(6.5, width * columns), height * rows + 0.3)
    return figure.subplots(rows, columns, squeeze=False)


def error_bars(axes: Axes, places: np.ndarray, values: Sequence[Value | None], **style: object) -> None:
    known = [[v.share, *v.interval] if v and v.interval else [np.nan] * 3 for v in values]
    share, low, high = 100 * np.array(known, float).T
    axes.errorbar(places, share, (share - low, high - share), marker="o", ms=4, capsize=2, lw=1.2, **style)  # type: ignore[arg-type]


def name_places(axes: Axes, names: Sequence[str], title: str) -> None:
    axes.set_xticks(range(len(names)), names, fontsize=8)
    axes.set(xlim=(-0.5, len(names) - 0.5), ylim=(0, 1.02 * axes.get_ylim()[1]))  # room for a marker at the top
    axes.set_title(title, fontsize=9)
    axes.grid(alpha=0.3, axis="y")


def neighbour_agreement(points: np.ndarray, labels: np.ndarray) -> float:
    """The share of the points whose nearest other point has their label."""
    _, nearest = KDTree(points).query(points, 2)
    other = np.where(nearest[:, 0] == np.arange(len(points)), nearest[:, 1], nearest[:, 0])
    return float((labels[other.clip(max=len(points) - 1)] == labels).mean())
