"""The figures of mae.toml."""

from collections import defaultdict

import numpy as np
from matplotlib.figure import Figure

from rvbench.core.radius import format_eps
from rvbench.papers.cells import ATTACKED, CellSpec, TableCell, by_threat
from rvbench.papers.drawing import Observed, error_bars, name_places, neighbour_agreement, panels
from rvbench.papers.experiment import Exhibit
from rvbench.papers.results import Results, Value
from rvbench.records.schema import Json

GREY = 128  # a hidden pixel, and the zero of a saliency map


def _values(results: Results, exhibit: Exhibit) -> list[tuple[str, TableCell, Value | None]]:
    """Under each column's name, and the worst cases under a name of their own."""
    cells = [cell for cell in exhibit.cells(results.scale) if cell.planned]
    values = [(cell.column, cell, results.under_protocol(cell.spec)) for cell in cells]
    groups = [group for group in by_threat(cells) if group[0].spec.kind in ATTACKED]
    return values + [("Worst case", each[0], results.worst_case(each)) for each in groups]


def _accuracy_remark(observed: Observed) -> str:
    return (
        f"Linf {format_eps(observed[0][0].spec.eps)}, with 95% intervals. Named attacks follow the paper's protocol; "
        "the worst case includes cascade."
    )


def by_dataset(figure: Figure, results: Results, exhibit: Exhibit, observed: Observed) -> str:
    groups: dict[str, dict[str, dict[CellSpec, Value | None]]] = defaultdict(lambda: defaultdict(dict))
    for name, cell, value in _values(results, exhibit):
        groups[name][cell.row][cell.spec] = value
    for axes, (name, lines) in zip(panels(figure, 1, len(groups), 2.7, 3.4)[0], groups.items(), strict=True):
        for index, (label, values) in enumerate(lines.items()):
            places = np.arange(len(values)) + 0.17 * (index - (len(lines) - 1) / 2)
            error_bars(axes, places, list(values.values()), label=label, color=f"C{index}", ls="")
            if name != "Worst case":
                printed = [results.paper.published_by_spec.get(spec, np.nan) for spec in values]
                axes.plot(places, printed, "D", ms=4, mfc="none", color=f"C{index}")
        name_places(axes, [spec.dataset for spec in values], name)
    for axes in figure.axes[2:]:
        axes.set_ylim(figure.axes[1].get_ylim())
    figure.axes[0].set_ylabel("accuracy (%)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, fontsize=8)
    return f"{_accuracy_remark(observed)} Hollow diamonds are the published figures."


def by_row(figure: Figure, results: Results, exhibit: Exhibit, observed: Observed) -> str:
    """The first column has a panel of its own, and the others share one."""
    lines: dict[str, dict[str, Value | None]] = defaultdict(dict)
    for name, cell, value in _values(results, exhibit):
        lines[name][cell.row] = value
    (first, clean), *others = lines.items()
    left, right = panels(figure, 1, 2, 5.4, 3.2)[0]
    places = np.arange(len(clean))
    error_bars(left, places, list(clean.values()), color="black")
    for index, (name, values) in enumerate(others):
        error_bars(right, places + 0.12 * (index - (len(others) - 1) / 2), list(values.values()), label=name)
    for axes, title in ((left, first), (right, "Under attack")):
        name_places(axes, list(clean), title)
        axes.set(xlabel=exhibit.row_title.lower(), ylabel="accuracy (%)")
    right.legend(fontsize=8)
    return _accuracy_remark(observed)


def bars(figure: Figure, results: Results, exhibit: Exhibit, observed: Observed) -> str:
    """Each row beside the one published figure that it might explain."""
    axes, names = panels(figure, 1, 1, 8, 2.8)[0, 0], []
    for place, (cell, _) in enumerate(observed):
        value = results.under_protocol(cell.spec)
        assert value and value.share is not None and value.interval
        share, (low, high) = 100 * value.share, 100 * np.array(value.interval)
        axes.barh(place, share, 0.6, xerr=[[share - low], [high - share]], capsize=2, color="C0")
        axes.annotate(f"{share:.1f}", (high, place), (4, 0), textcoords="offset points", va="center", fontsize=8)
        names.append(f"{cell.row} (n = {value.n})")
    specs = [cell.spec for cell in exhibit.cells(results.scale)]
    for printed in filter(None, map(results.paper.published_by_spec.get, specs)):
        axes.axvline(printed, color="black", ls="--", lw=1)
        axes.annotate(f"published: {printed} ", (printed, -0.3), ha="right", va="center", fontsize=8)
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set(xlabel="robust accuracy (%)", xlim=(0, 1.08 * axes.get_xlim()[1]), ylim=(len(names) - 0.5, -0.5))
    return f"Linf {format_eps(specs[0].eps)}, with 95% intervals."


def _pictures(stored: Json) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(stored["hex"]), np.uint8).reshape(stored["shape"]).transpose(0, 2, 3, 1)


def _gallery(figure: Figure, columns: dict[str, np.ndarray]) -> None:
    grid = panels(figure, len(next(iter(columns.values()))), len(columns), 1.6, 1.45)
    for column, (title, pictures) in zip(grid.T, columns.items(), strict=True):
        column[0].set_title(title, fontsize=8)
        for axes, picture in zip(column, pictures, strict=True):
            axes.imshow(picture, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
            axes.set(xticks=[], yticks=[])


def saliency(figure: Figure, results: Results, exhibit: Exhibit, observed: Observed) -> str:
    record = observed[0][1]
    titles = {"images": "image", "grad_cam": "Guided Grad-CAM", "backpropagation": "guided backpropagation"}
    empty, left_out = (_pictures(record["grad_cam"]) == GREY).all((1, 2, 3)), ""
    if empty.mean() >= 0.5:
        del titles["grad_cam"]
        left_out = (
            f" Guided Grad-CAM is left out, because its ReLU leaves {empty.sum()} of its {len(empty)} maps empty."
        )
    _gallery(
        figure,
        {
            f"{side}:\n{titles[name]}": np.split(_pictures(record[name]), 2)[i]
            for name in titles
            for i, side in enumerate(("clean", "adversarial"))
        },
    )
    alike = np.corrcoef(_pictures(record["backpropagation"]).reshape(2, -1))[0, 1]
    return (
        f"Maps of the guide, each scaled on its own. The examples are Eq. 3's, at Linf {format_eps(record['eps'])}. "
        f"The clean and adversarial backpropagation maps correlate at {alike:.2f}.{left_out}"
    )


def reconstruction(figure: Figure, results: Results, exhibit: Exhibit, observed: Observed) -> str:
    first = observed[0][1]
    columns = {"adversarial": _pictures(first["images"]), "masked": _pictures(first["masked"])}
    for cell, record in observed:
        restored, hidden = _pictures(record["restored"]), _pictures(record["masked"]) == GREY
        error = np.sqrt(np.square(restored.astype(float) - _pictures(record["images"]))[hidden].mean())
        columns[f"{cell.row}\nerror {error:.1f}"] = restored
    _gallery(figure, columns)
    return (
        f"The examples are Eq. 3's, at Linf {format_eps(first['eps'])}. Visible patches are shown as they came. The "
        f"error is the root mean square over the hidden pixels of these {len(restored)} images, in levels out of 255."
    )


def detector_space(figure: Figure, results: Results, exhibit: Exhibit, observed: Observed) -> str:
    for axes, (cell, record) in zip(panels(figure, 1, len(observed), 3, 3.2)[0], observed, strict=True):
        points = np.array(record["points"])
        is_clean = np.arange(len(points)) < record["clean"]
        for name, rows, marker in (("clean", is_clean, "o"), ("adversarial", ~is_clean, "^")):
            axes.scatter(*points[rows].T, s=10, marker=marker, alpha=0.7, label=f"{rows.sum()} {name}")
        axes.set_title(f"{cell.row}, {cell.column}: {neighbour_agreement(points, is_clean):.0%}", fontsize=9)
        axes.set(xticks=[], yticks=[])
        axes.legend(fontsize=7, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False)
    return (
        f"Examples that fool the undefended classifier at Linf {format_eps(observed[0][0].spec.eps)}. Each title gives "
        "the share of points whose nearest neighbour is of their own kind, which is about 50% where the kinds mix."
    )
