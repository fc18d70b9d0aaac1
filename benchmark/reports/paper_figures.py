"""A paper's figures, drawn from stored results. Those of accuracies and losses are here."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rvbench.core.radius import format_eps
from rvbench.papers.cells import ATTACKED, CellSpec, TableCell, by_threat
from rvbench.papers.experiment import Exhibit
from rvbench.papers.results import Results, Value
from rvbench.records.statistics import accuracy_interval
from rvbench.reports.paper_pictures import (
    Observed,
    detector_space,
    member_space,
    panels,
    reconstruction,
    saliency,
)
from rvbench.reports.paper_tables import scale_label
from rvbench.reports.plot_style import plain, save_figure
from rvbench.reports.tables import percent

VALIDATION_IMAGES = 1000  # of a history that was stored without its own count


def draw(results: Results, exhibit: Exhibit, path: Path) -> bool:
    """False, with nothing drawn, if none of it has been run. A figure with gaps names the command that fills them."""
    cells = [cell for cell in exhibit.cells(results.scale) if cell.planned]
    observed = [(cell, record) for cell in cells if (record := results.record(cell.spec))]
    if not observed:
        return False
    figure = Figure(layout="constrained")
    remark = _DRAWINGS[exhibit.drawing](figure, results, exhibit, observed)
    counts = [record["n"] for _, record in observed if "outcomes" in record]  # other figures state their own
    lines = [f"{exhibit.title}: measured on {scale_label(results, dict(observed), counts)}."]
    lines.append(" ".join([remark, *results.departures(cells)]))
    if not all(map(results.record, exhibit.jobs(results.scale))):
        lines.append(f"Parts have not been run: {results.paper.command(exhibit, results.scale)}")
    caption = "\n".join(textwrap.fill(line, int(14 * figure.get_figwidth())) for line in lines)
    figure.set_figheight(figure.get_figheight() + 0.16 * caption.count("\n"))
    figure.suptitle(plain(caption), fontsize=9)
    save_figure(figure, path)
    return True


def _values(results: Results, exhibit: Exhibit) -> list[tuple[str, TableCell, Value | None]]:
    """Under each column's name, and the worst cases under a name of their own."""
    cells = [cell for cell in exhibit.cells(results.scale) if cell.planned]
    values = [(cell.column, cell, results.under_protocol(cell.spec)) for cell in cells]
    groups = [group for group in by_threat(cells) if group[0].spec.kind in ATTACKED]
    return values + [("Worst case", each[0], results.worst_case(each)) for each in groups]


def _points(axes: Axes, places: np.ndarray, values: Sequence[Value | None], **style: object) -> None:
    known = [[v.share, *v.interval] if v and v.interval else [np.nan] * 3 for v in values]
    share, low, high = 100 * np.array(known, float).T
    axes.errorbar(places, share, (share - low, high - share), marker="o", ms=4, capsize=2, lw=1.2, **style)  # type: ignore[arg-type]


def _label(axes: Axes, names: Sequence[str], title: str) -> None:
    axes.set_xticks(range(len(names)), names, fontsize=8)
    axes.set(xlim=(-0.5, len(names) - 0.5), ylim=(0, 1.02 * axes.get_ylim()[1]))  # room for a marker at the top
    axes.set_title(title, fontsize=9)
    axes.grid(alpha=0.3, axis="y")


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
            _points(axes, places, list(values.values()), label=label, color=f"C{index}", ls="")
            if name != "Worst case":
                printed = [results.paper.published_by_spec.get(spec, np.nan) for spec in values]
                axes.plot(places, printed, "D", ms=4, mfc="none", color=f"C{index}")
        _label(axes, [spec.dataset for spec in values], name)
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
    _points(left, places, list(clean.values()), color="black")
    for index, (name, values) in enumerate(others):
        _points(right, places + 0.12 * (index - (len(others) - 1) / 2), list(values.values()), label=name)
    for axes, title in ((left, first), (right, "Under attack")):
        _label(axes, list(clean), title)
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


def history(figure: Figure, results: Results, exhibit: Exhibit, observed: Observed) -> str:
    axes = panels(figure, 1, 1, 8, 3.6)[0, 0]
    for cell, record in observed:
        n = record.get("n", VALIDATION_IMAGES)
        (line,) = axes.plot(record["epochs"], 100 * np.array(record["accuracy"]), marker="o", ms=3, label=cell.row)
        low, high = 100 * np.array([accuracy_interval(share, n) for share in record["accuracy"]]).T
        axes.fill_between(record["epochs"], low, high, color=line.get_color(), alpha=0.12, linewidth=0)
    for cell, printed in results.paper.published(results.paper.exhibits["Table 2"]).items():
        if (cell.spec.dataset, cell.spec.attack) == (observed[0][0].spec.dataset, "fgsm"):
            axes.axhline(printed, color="black", ls="--", lw=1)
            axes.annotate(
                f"published on test images: {cell.row}, {printed}",
                (0.01, printed + 0.7),
                xycoords=("axes fraction", "data"),
                fontsize=8,
            )
    axes.set(xlabel="epoch", ylabel="validation accuracy under FGSM (%)", ylim=(0, 1.08 * axes.get_ylim()[1]))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    return f"Linf {format_eps(observed[0][1]['eps'])}, one seed, with 95% intervals for the {n} validation images."


def losses(figure: Figure, results: Results, exhibit: Exhibit, observed: Observed) -> str:
    left, right = panels(figure, 1, 2, 4.8, 3.2)[0]
    for cell, record in observed:
        curves = record.get("curves", defaultdict(list))
        label = cell.row if curves else f"{cell.row}: not recorded"
        for axes, name in ((left, "classification_loss"), (right, "contrastive_loss")):
            (line,) = axes.plot(curves["epoch"], curves[name], lw=1.2, label=label)
            if "kept_epoch" in record:
                axes.axvline(record["kept_epoch"], color=line.get_color(), ls=":", lw=1)
    left.set(xlabel="epoch", ylabel="L_c", yscale="log")
    right.set(xlabel="epoch", ylabel="L_cont", ylim=(0, None))
    right.legend(fontsize=8, loc="lower right")
    return (
        "Means over each epoch. The diversity loss acts once L_c nears zero, and L_cont then rises. "
        "A dotted line marks the epoch whose weights were kept."
    )


def transfer(figure: Figure, results: Results, exhibit: Exhibit, observed: Observed) -> str:
    columns: dict[str, list] = defaultdict(list)
    for cell, record in observed:
        columns[cell.column].append((cell, 100 * np.array(record["matrix"])))
    for axes, (name, entries) in zip(panels(figure, 1, len(columns), 4.8, 3.4)[0], columns.items(), strict=True):
        places, specs = np.arange(len(entries)), [cell.spec for cell, _ in entries]
        pairs = np.array([matrix[~np.eye(len(matrix), dtype=bool)] for _, matrix in entries])
        axes.plot(
            np.repeat(places - 0.15, pairs.shape[1]), pairs.ravel(), "_", color="grey", label="one pair of members"
        )
        means = list(map(results.under_protocol, specs))  # the table's own, since another sum can round the other way
        _points(axes, places, means, ls="", label="measured mean, 95% interval")
        for place, mean in zip(places, means, strict=True):
            assert mean and mean.share is not None
            axes.annotate(percent(mean.share), (place + 0.08, 100 * mean.share), va="center", fontsize=8, color="C0")
        if printed := [
            (place, share) for place, spec in enumerate(specs) if (share := results.paper.published_by_spec.get(spec))
        ]:
            axes.plot(*zip(*printed, strict=True), "D", mfc="none", color="black", label="published mean")
        _label(axes, [cell.row for cell, _ in entries], name)
    figure.axes[0].set_ylabel("accuracy on another member's examples (%)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize=8)
    radii = dict.fromkeys(f"{format_eps(cell.spec.eps)} on {cell.spec.dataset}" for cell, _ in observed)
    return f"Linf {', '.join(radii)}, under the paper's protocol. Higher means less transfer."


_DRAWINGS: dict[str, Callable[[Figure, Results, Exhibit, Observed], str]] = {
    each.__name__: each
    for each in (
        *(bars, by_dataset, by_row, history, losses, transfer),
        *(saliency, reconstruction, detector_space, member_space),
    )
}
