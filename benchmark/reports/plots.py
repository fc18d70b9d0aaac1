"""Curves and example images."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rvbench.core.files import atomic_write
from rvbench.core.radius import format_eps
from rvbench.records.schema import RunRecord
from rvbench.records.summaries import attack_label, defense_label
from rvbench.reports.runs import scale

if TYPE_CHECKING:
    from rvbench.evaluation.examples import Example


def plain(text: str) -> str:
    """Matplotlib reads dollars as mathematics, and hides legend entries that start with an underscore."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def save_figure(figure: Figure, path: Path) -> None:
    with atomic_write(path.expanduser()) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)


def plot_curves(records: Sequence[RunRecord], path: Path) -> None:
    """Accuracy against the radius, starting from the clean accuracy at 0."""
    curves = defaultdict(list)
    for record in records:
        curves[defense_label(record), attack_label(record)].append(record)
    defenses, attacks = (list(dict.fromkeys(names)) for names in zip(*curves, strict=True))
    figure = Figure((7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for (defense, attack), runs in curves.items():
        points = {0.0: (runs[0]["clean_accuracy"], *runs[0]["clean_ci95"])}
        points |= {run["eps"]: (run["robust_accuracy"], *run["ci95"]) for run in runs}
        accuracy, low, high = 100 * np.array(list(points.values())).T
        colour = f"C{defenses.index(defense) if len(defenses) > 1 else attacks.index(attack)}"
        style = ("-", "--", ":", "-.")[attacks.index(attack) % 4]
        axes.plot(list(points), accuracy, style, marker="o", ms=4, color=colour, label=plain(f"{defense}, {attack}"))
        axes.fill_between(list(points), low, high, color=colour, alpha=0.12, linewidth=0)
    radii = sorted({0.0, *(record["eps"] for record in records)})
    axes.set_xticks(radii, list(map(format_eps, radii)), rotation=45 if len(radii) > 5 else 0)
    axes.set(xlabel=f"radius ({records[0]['norm']})", ylabel="accuracy (%), with 95% intervals", ylim=(0, 100))
    axes.set_title(plain(scale(records[0])), fontsize=10)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", fontsize=8)
    save_figure(figure, path)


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
