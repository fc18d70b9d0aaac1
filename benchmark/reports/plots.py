"""Curves and example images."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rvbench.records.queries import success_curve
from rvbench.records.schema import RunRecord
from rvbench.records.summaries import WORST_CASE, attack_label, defense_label
from rvbench.reports.labels import scale, threat_label
from rvbench.reports.plot_style import Bar, add_curve, curve_axes, line_style, mark_radii, plain, plot_bars, save_figure

if TYPE_CHECKING:
    from rvbench.evaluation.measures.examples import Example


def plot_runs(records: Sequence[Any], path: Path) -> None:
    """Curves over the epoch, the queries or the radius. Runs with a target or several norms get a bar each."""
    if numbered := [run for run in records if run.get("epoch") is not None and "target" not in run]:
        _plot_epochs(numbered, path)
    elif counted := [run for run in records if run.get("query_curve")]:
        _plot_queries(counted, path)
    elif len({record["norm"] for record in records}) == 1 and "target" not in records[0]:
        _plot_curves(records, path)
    else:
        plot_run_bars(records, path)


def plot_run_bars(records: Sequence[Any], path: Path) -> None:
    is_targeted = "target" in records[0]
    share, interval = ("success_rate", "success_ci95") if is_targeted else ("robust_accuracy", "ci95")
    bars = [
        Bar((defense_label(run), threat_label(run), attack_label(run)), run[share], run[interval]) for run in records
    ]
    words = "driven to the target" if is_targeted else "robust accuracy"
    plot_bars(bars, path, scale(records[0]), f"{words} (%), with 95% intervals")


def _plot_epochs(records: Sequence[Any], path: Path) -> None:
    """Of each checkpoint and threat only the last record counts, which is the worst case of its attacks."""
    curves: dict[str, dict[int, Any]] = {"clean": {}}
    for run in records:
        curves["clean"][run["epoch"]] = run["clean_accuracy"], *run["clean_ci95"]
        curves.setdefault(threat_label(run), {})[run["epoch"]] = run["robust_accuracy"], *run["ci95"]
    attacks = ", ".join(dict.fromkeys(attack_label(run) for run in records if run["attack"] != WORST_CASE))
    with curve_axes(path, f"{attacks}\n{scale(records[0])}", "epoch", "accuracy (%), 95% intervals") as axes:
        for index, (label, points) in enumerate(curves.items()):
            add_curve(axes, points, line_style(index) | {"label": label, "markevery": 1 + len(points) // 25})
        if best := [(run["epoch"], curves[threat_label(run)][run["epoch"]][0] * 100) for run in records if run["best"]]:
            axes.plot(*zip(*best, strict=True), "k*", label="best")
        axes.locator_params(axis="x", integer=True, nbins=6)


def _plot_queries(records: Sequence[Any], path: Path) -> None:
    with curve_axes(path, scale(records[0]), "queries", "success (%), 95% intervals") as axes:
        for index, run in enumerate(records):
            curve = success_curve(run["queries_used"], {1, run["queries"], *filter(None, run["queries_used"])})
            points = {each["queries"]: (each["success_rate"], *each["ci95"]) for each in curve}
            label = plain(f"{defense_label(run)}, {attack_label(run)}, {threat_label(run)}")
            add_curve(axes, points, line_style(index) | {"label": label}, steps=True)
        axes.set_xscale("log")


def _plot_curves(records: Sequence[RunRecord], path: Path) -> None:
    """Accuracy against the radius, starting from the clean accuracy at 0."""
    curves = defaultdict(list)
    for record in records:
        curves[defense_label(record), attack_label(record)].append(record)
    defenses, attacks = (list(dict.fromkeys(names)) for names in zip(*curves, strict=True))
    first, is_crossed = records[0], len(defenses) > 1 and len(attacks) > 1
    shared = [] if is_crossed else [attacks[0] if len(attacks) == 1 else defenses[0]]
    xlabel = f"radius ({first['norm']}{', 8-bit' if first.get('eight_bit') else ''})"
    with curve_axes(path, "\n".join([*shared, scale(first)]), xlabel, "accuracy (%), 95% intervals") as axes:
        for index, ((defense, attack), runs) in enumerate(curves.items()):
            points = {0.0: (runs[0]["clean_accuracy"], *runs[0]["clean_ci95"])}
            points |= {run["eps"]: (run["robust_accuracy"], *run["ci95"]) for run in runs}
            style = line_style(defenses.index(defense), attacks.index(attack)) if is_crossed else line_style(index)
            label = None if is_crossed else plain(defense if len(attacks) == 1 else attack)
            has_band = not is_crossed or attack == attacks[-1]  # more bands would hide each other
            add_curve(axes, points, style | {"label": label}, band=has_band)
        if is_crossed:  # the marker stands for the model, and the dashes for the attack
            for index, defense in enumerate(defenses):
                axes.plot([], [], label=plain(defense), **line_style(index))[0].set_linestyle("none")
            for index, attack in enumerate(attacks):
                axes.plot([], [], label=plain(attack), **line_style(0, index))[0].set_marker("none")
        mark_radii(axes, [0.0, *(record["eps"] for record in records)])


def show_examples(examples: Sequence["Example"], class_names: Sequence[str], path: Path) -> None:
    def name(label: int) -> str:
        return plain(class_names[label][:18]) if label < len(class_names) else f"class {label}"

    figure = Figure((1.6 * len(examples) + 0.4, 5.4), layout="constrained")
    for column, example in zip(figure.subplots(3, len(examples), squeeze=False).T, examples, strict=True):
        change = example.adversarial - example.clean
        largest = max(float(np.abs(change).max()), 1e-12)
        _draw(column[0], example.clean, f"label: {name(example.label)}\nseen as: {name(example.clean_prediction)}")
        _draw(column[1], 0.5 + change / (2 * largest), f"change, up to {largest:.3g}")
        _draw(column[2], example.adversarial, f"seen as: {name(example.prediction)}")
        column[2].title.set_color("black" if example.prediction == example.label else "firebrick")
    for row, label in enumerate(("clean", "perturbation", "adversarial")):
        figure.axes[row * len(examples)].set_ylabel(label)
    save_figure(figure, path)


def _draw(axes: Axes, image: np.ndarray, title: str) -> None:
    pixels = image.transpose(1, 2, 0) if len(image) == 3 else image.mean(0)
    axes.imshow(pixels.clip(0, 1), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    axes.set(xticks=[], yticks=[])
    axes.set_title(title, fontsize=8)
