"""The picture of `transfer`."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from rvbench.records.schema import TransferRecord
from rvbench.records.summaries import attack_label, defense_label
from rvbench.reports.labels import scale, threat_label
from rvbench.reports.plot_style import COLUMN, column_figure, wrapped
from rvbench.reports.transfers import Matrix


def plot_transfers(records: Sequence[TransferRecord], path: Path, *, success_rate: bool) -> None:
    """One matrix for each record. Two share a row where both stay legible."""
    matrices = [Matrix.of(record, success_rate) for record in records]
    ticks = [[name.removeprefix("member ") for name in record["members"]] for record in records]
    is_small = all(len(names) <= 4 and max(map(len, names)) <= 3 for names in ticks)
    columns = 2 if is_small and len(records) > 1 else 1
    rows = math.ceil(len(records) / columns)
    title = f"{matrices[0].words} (%)\n{scale(records[0])}"
    with column_figure(path, title, 0.3 + rows * (2.05 if columns == 2 else 0.85 * COLUMN)) as figure:
        for index, (record, matrix, names) in enumerate(zip(records, matrices, ticks, strict=True)):
            axes = figure.add_subplot(rows, columns, index + 1)
            heading = wrapped(f"{defense_label(record)}, {attack_label(record)}, {threat_label(record)}", 48 // columns)
            axes.set_title(f"{heading}\noff the diagonal: {100 * matrix.average:.1f}")
            _draw(axes, 100 * np.array(matrix.cells), names)


def _draw(axes: Axes, cells: np.ndarray, names: Sequence[str]) -> None:
    axes.imshow(cells, cmap="Blues", vmin=0, vmax=100)
    for (row, column), value in np.ndenumerate(cells):
        text, colour = f"{value:.{int(len(cells) <= 6)}f}", "white" if value > 60 else "black"
        axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=7)
    labels, is_long = [wrapped(name, 16) for name in names], len(names) * max(map(len, names)) > 30
    axes.set_xticks(range(len(names)), labels, rotation=90 if is_long else 0)
    axes.set_yticks(range(len(names)), labels)
    axes.set(xlabel="tested", ylabel="attacked")
