"""The pictures of `certify`, `distances` and `corruptions`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rvbench.records.corruptions import MEAN
from rvbench.records.distances import accuracy_curve, as_array
from rvbench.records.schema import CertificateRecord, CorruptionRecord, DistanceRecord, Sample
from rvbench.records.summaries import defense_label
from rvbench.reports.plots import plain, save_figure
from rvbench.reports.runs import scale


@contextmanager
def _axes(sample: Sample, xlabel: str, ylabel: str, path: Path) -> Iterator[Axes]:
    figure = Figure((7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    yield axes
    axes.set(xlabel=xlabel, ylabel=ylabel, ylim=(0, 100))
    axes.set_title(plain(scale(sample)), fontsize=10)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", fontsize=8)
    save_figure(figure, path)


def _percents(points: Sequence[Any], name: str) -> np.ndarray:
    """A missing figure becomes NaN, which is not drawn."""
    return 100 * np.array([point[name] for point in points], float).T


def plot_distances(records: Sequence[DistanceRecord], path: Path) -> None:
    with _axes(records[0], f"radius ({records[0]['norm']})", "accuracy (%), with 95% intervals", path) as axes:
        for record in records:
            distances = as_array(record["distance"])
            radii = np.unique([0, *distances[np.isfinite(distances)]])
            curve, label = accuracy_curve(distances, radii), plain(defense_label(record))
            (line,) = axes.step(radii, _percents(curve, "robust_accuracy"), where="post", label=label)
            low, high = _percents(curve, "ci95")
            axes.fill_between(radii, low, high, step="post", color=line.get_color(), alpha=0.12, linewidth=0)


def plot_certificates(records: Sequence[CertificateRecord], path: Path) -> None:
    with _axes(records[0], f"radius ({records[0]['norm']})", "accuracy (%)", path) as axes:
        for name, group in groupby(records, defense_label):
            points = list(group)
            radii = [point["eps"] for point in points]
            lower, upper = _percents(points, "certified_accuracy"), _percents(points, "robust_accuracy")
            (line,) = axes.plot(radii, lower, marker="^", label=plain(f"{name}, certified"))
            if not np.isnan(upper).all():
                axes.plot(radii, upper, "v--", color=line.get_color(), label=plain(f"{name}, attacked"))
                axes.fill_between(radii, lower, upper, color=line.get_color(), alpha=0.12, linewidth=0)


def plot_corruptions(records: Sequence[CorruptionRecord], path: Path) -> None:
    means = [record for record in records if record["corruption"] == MEAN and record["severity"]]
    with _axes(records[0], "severity", "mean accuracy (%), with 95% intervals", path) as axes:
        for name, group in groupby(means, defense_label):
            points = list(group)
            severities, (low, high) = range(1, len(points) + 1), _percents(points, "ci95")
            (line,) = axes.plot(severities, _percents(points, "accuracy"), marker="o", label=plain(name))
            axes.fill_between(severities, low, high, color=line.get_color(), alpha=0.12, linewidth=0)
            axes.set_xticks(severities)
