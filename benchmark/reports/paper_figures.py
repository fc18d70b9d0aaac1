"""A paper's figures, drawn from stored results."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from rvbench.core.radius import format_eps
from rvbench.papers.experiment import ATTACKED, Exhibit, TableCell, by_threat
from rvbench.papers.results import Results, Value
from rvbench.records.schema import Json
from rvbench.reports.papers import scale_label
from rvbench.reports.plots import plain, save_figure

Observed = Sequence[tuple[TableCell, Json]]


def draw(results: Results, exhibit: Exhibit, path: Path) -> bool:
    """False, with nothing drawn, if none of it has been run. A figure with gaps names the command that fills them."""
    cells = exhibit.cells(results.scale)
    observed = [(cell, record) for cell in cells if (record := results.record(cell.spec))]
    if not observed:
        return False
    figure = Figure(layout="constrained")
    remark = _DRAWINGS[exhibit.drawing](figure, results, cells, observed)
    lines = [f"{exhibit.title}: measured on {scale_label(results, dict(observed))}.", remark]
    if not all(map(results.record, exhibit.jobs(results.scale))):
        lines.append(f"Parts have not been run: {results.paper.command(exhibit, results.scale)}")
    width = int(13 * figure.get_figwidth())
    figure.suptitle(plain("\n".join(textwrap.fill(line, width) for line in lines)), fontsize=9)
    save_figure(figure, path)
    return True


def _panels(figure: Figure, rows: int, columns: int, width: float, height: float) -> np.ndarray:
    figure.set_size_inches(max(6.5, width * columns), height * rows + 1)
    return figure.subplots(rows, columns, squeeze=False)


def _values(results: Results, cells: Sequence[TableCell]) -> list[tuple[str, TableCell, Value | None]]:
    """Under each column's name, and the worst cases under a name of their own."""
    values = [(cell.column, cell, results.under_protocol(cell.spec)) for cell in cells]
    groups = [group for group in by_threat(cells) if group[0].spec.kind in ATTACKED]
    return values + [("Worst case", each[0], results.worst_case([cell.spec for cell in each])) for each in groups]


def _line(axes: Axes, points: dict[str, Value | None], label: str, shift: float = 0) -> None:
    known = [[v.share, *v.interval] if v and v.interval else [np.nan] * 3 for v in points.values()]
    share, low, high = 100 * np.array(known, float).T
    places = np.arange(len(points))
    axes.errorbar(places + shift, share, (share - low, high - share), marker="o", ms=4, capsize=2, lw=1.2, label=label)
    axes.set_xticks(places, list(points), fontsize=8)
    axes.set(xlim=(-0.5, len(points) - 0.5), ylim=(-2, 102))
    axes.grid(alpha=0.3)


def _accuracy_remark(cells: Sequence[TableCell]) -> str:
    return (
        f"Linf {format_eps(cells[0].spec.eps)}, with 95% intervals. Named attacks follow the paper's protocol; "
        "the worst case includes cascade."
    )


def by_dataset(figure: Figure, results: Results, cells: Sequence[TableCell], observed: Observed) -> str:
    panels: dict[str, dict[str, dict[str, Value | None]]] = defaultdict(lambda: defaultdict(dict))
    for name, cell, value in _values(results, cells):
        panels[name][cell.row][cell.spec.dataset] = value
    for axes, (name, lines) in zip(_panels(figure, 1, len(panels), 2.7, 3)[0], panels.items(), strict=True):
        for index, (label, points) in enumerate(lines.items()):
            _line(axes, points, label, 0.07 * (index - (len(lines) - 1) / 2))
        axes.set_title(name, fontsize=9)
    figure.axes[0].set_ylabel("accuracy (%)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, fontsize=8)
    return _accuracy_remark(cells)


def by_row(figure: Figure, results: Results, cells: Sequence[TableCell], observed: Observed) -> str:
    """The first column goes into the panel of each other one."""
    lines: dict[str, dict[str, Value | None]] = defaultdict(dict)
    for name, cell, value in _values(results, cells):
        lines[name][cell.row] = value
    first, *others = lines
    for axes, name in zip(_panels(figure, 1, len(others), 4.8, 3.2)[0], others, strict=True):
        _line(axes, lines[first], first, -0.05)
        _line(axes, lines[name], name, 0.05)
        axes.legend(fontsize=8)
    figure.axes[0].set_ylabel("accuracy (%)")
    return _accuracy_remark(cells)


def history(figure: Figure, results: Results, cells: Sequence[TableCell], observed: Observed) -> str:
    axes = _panels(figure, 1, 1, 7, 3.6)[0, 0]
    for cell, record in observed:
        axes.plot(record["epochs"], 100 * np.array(record["accuracy"]), marker="o", ms=3, label=cell.row)
    axes.set(xlabel="epoch", ylabel="validation accuracy under FGSM (%)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    return f"Linf {format_eps(observed[0][1]['eps'])}, on the validation images and not the n test images; one seed."


def matrices(figure: Figure, results: Results, cells: Sequence[TableCell], observed: Observed) -> str:
    rows, columns = list(dict.fromkeys(c.row for c in cells)), list(dict.fromkeys(c.column for c in cells))
    panels, records = _panels(figure, len(columns), len(rows), 2.7, 2.6), dict(observed)
    for cell in cells:
        axes = panels[columns.index(cell.column), rows.index(cell.row)]
        axes.set_title(f"{cell.row}, {cell.column}" + ("" if cell in records else ": not run"), fontsize=9)
        if cell not in records:
            axes.set(xticks=[], yticks=[])
            continue
        matrix = 100 * np.array(records[cell]["matrix"])
        image = axes.imshow(matrix, vmin=0, vmax=100)
        for (row, column), value in np.ndenumerate(matrix):
            axes.text(column, row, f"{value:.1f}", ha="center", va="center", color="white" if value < 60 else "black")
        names = [str(member + 1) for member in range(len(matrix))]
        axes.set_xticks(range(len(matrix)), names)
        axes.set_yticks(range(len(matrix)), names)
        axes.set(xlabel="member tested", ylabel="member attacked")
    figure.colorbar(image, ax=panels, label="accuracy (%)", shrink=0.7)
    radii = dict.fromkeys(f"{format_eps(cell.spec.eps)} on {cell.spec.dataset}" for cell in cells)
    return f"Linf {', '.join(radii)}, under the paper's protocol."


def _pictures(stored: Json) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(stored["hex"]), np.uint8).reshape(stored["shape"]).transpose(0, 2, 3, 1)


def _gallery(figure: Figure, columns: dict[str, np.ndarray]) -> np.ndarray:
    panels = _panels(figure, len(next(iter(columns.values()))), len(columns), 1.5, 1.45)
    for column, (title, pictures) in zip(panels.T, columns.items(), strict=True):
        column[0].set_title(title, fontsize=8)
        for axes, picture in zip(column, pictures, strict=True):
            axes.imshow(picture, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
    return panels


def saliency(figure: Figure, results: Results, cells: Sequence[TableCell], observed: Observed) -> str:
    record = observed[0][1]
    titles = {"images": "image", "grad_cam": "Guided Grad-CAM", "backpropagation": "guided backpropagation"}
    sides = enumerate(("clean", "adversarial"))
    _gallery(
        figure,
        {f"{side}:\n{titles[name]}": np.split(_pictures(record[name]), 2)[i] for i, side in sides for name in titles},
    )
    return (
        f"Maps of the guide, each scaled on its own. The examples are Eq. 3's, at Linf {format_eps(record['eps'])}. "
        "A flat Grad-CAM map means that its ReLU left nothing."
    )


def reconstruction(figure: Figure, results: Results, cells: Sequence[TableCell], observed: Observed) -> str:
    first = observed[0][1]
    inputs = {"adversarial": _pictures(first["images"]), "masked": _pictures(first["masked"])}
    _gallery(figure, inputs | {cell.row: _pictures(record["restored"]) for cell, record in observed})
    return f"The examples are Eq. 3's, at Linf {format_eps(first['eps'])}. Visible patches are shown as they came."


def detector_space(figure: Figure, results: Results, cells: Sequence[TableCell], observed: Observed) -> str:
    for axes, (cell, record) in zip(_panels(figure, 1, len(observed), 3, 3)[0], observed, strict=True):
        parts = np.split(np.array(record["points"]), [record["clean"]])
        for name, points, marker in zip(("clean", "adversarial"), parts, "o^", strict=True):
            axes.scatter(*points.T, s=10, marker=marker, alpha=0.7, label=f"{len(points)} {name}")
        axes.set_title(f"{cell.row}, {cell.column}", fontsize=9)
        axes.set(xticks=[], yticks=[])
        axes.legend(fontsize=7)
    return f"Examples that fool the undefended classifier at Linf {format_eps(cells[0].spec.eps)}."


def member_space(figure: Figure, results: Results, cells: Sequence[TableCell], observed: Observed) -> str:
    record, markers = observed[0][1], "o^sDvP"
    labels, members = record["labels"], len(record["features"]) // len(record["labels"])
    titles = {"features": "the members' features", "latents": "after the projector"}
    for axes, (name, title) in zip(_panels(figure, 1, 2, 4.5, 4.2)[0], titles.items(), strict=True):
        for points, marker in zip(np.split(np.array(record[name]), members), markers, strict=False):
            axes.scatter(*points.T, c=labels, cmap="tab10", vmin=-0.5, vmax=9.5, s=12, marker=marker, alpha=0.8)
        axes.set_title(title, fontsize=9)
        axes.set(xticks=[], yticks=[])
    keys = [Line2D([], [], ls="", marker=m, color="grey", label=f"member {i}") for i, m in enumerate(markers, 1)]
    figure.legend(handles=keys[:members], loc="outside lower center", ncols=members, fontsize=8)
    return f"{len(labels)} test images for each member. Colour is the true class."


_DRAWINGS: dict[str, Callable[[Figure, Results, Sequence[TableCell], Observed], str]] = {
    drawing.__name__: drawing
    for drawing in (by_dataset, by_row, history, matrices, saliency, reconstruction, detector_space, member_space)
}
