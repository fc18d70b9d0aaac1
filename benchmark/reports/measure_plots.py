"""The pictures of `certify`, `distances`, `corruptions` and `detect`."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from rvbench.records.corruptions import MEAN
from rvbench.records.distances import accuracy_curve, as_array
from rvbench.records.schema import CertificateRecord, CorruptionRecord, DetectionRecord, DistanceRecord
from rvbench.records.smoothing import proven_radii
from rvbench.records.summaries import defense_label
from rvbench.reports.labels import attacker_label, detector_label, scale, threat_label
from rvbench.reports.plot_style import Bar, add_band, add_curve, curve_axes, line_style, mark_radii, plain, plot_bars


def plot_distances(records: Sequence[DistanceRecord], path: Path, figure: str = "accuracy") -> None:
    with curve_axes(path, scale(records[0]), f"radius ({records[0]['norm']})", f"{figure} (%), 95% intervals") as axes:
        for index, record in enumerate(records):
            distances = as_array(record["distance"])
            curve = accuracy_curve(distances, {0, *distances[np.isfinite(distances)]})
            points = {each["eps"]: (each["robust_accuracy"], *each["ci95"]) for each in curve}
            add_curve(axes, points, line_style(index) | {"label": plain(defense_label(record))}, steps=True)
        axes.locator_params(axis="x", nbins=5)  # more labels like 0.0025 would run into each other


def plot_smoothed(records: Sequence[Any], path: Path) -> None:
    by_model = {defense_label(record): record | {"distance": proven_radii(record)} for record in records}
    plot_distances(list(by_model.values()), path, "certified")


def plot_certificates(records: Sequence[CertificateRecord], path: Path) -> None:
    with curve_axes(path, scale(records[0]), f"radius ({records[0]['norm']})", "accuracy (%)") as axes:
        for index, (name, group) in enumerate(groupby(records, defense_label)):
            points = [(each["eps"], each["certified_accuracy"], each["robust_accuracy"]) for each in group]
            radii, lower, upper = (np.array(points, float) * (1, 100, 100)).T  # None becomes NaN, which is not drawn
            style = line_style(index, 0)
            axes.plot(radii, lower, label=plain(f"{name}, certified"), **style)
            if not np.isnan(upper).all():
                axes.plot(radii, upper, label=plain(f"{name}, attacked"), **line_style(index, 1))[0].set(
                    markerfacecolor=style["color"], markersize=2.5
                )
                add_band(axes, radii, lower, upper, style)
        mark_radii(axes, [record["eps"] for record in records])


def plot_corruptions(records: Sequence[CorruptionRecord], path: Path) -> None:
    means = [record for record in records if record["corruption"] == MEAN and record["severity"]]
    with curve_axes(path, scale(records[0]), "severity", "mean accuracy (%), 95% intervals") as axes:
        for index, (name, group) in enumerate(groupby(means, defense_label)):
            points = {each["severity"] or 0: (each["accuracy"], *each["ci95"]) for each in group}
            add_curve(axes, points, line_style(index) | {"label": plain(name)})
            axes.set_xticks(list(points))


def plot_detections(records: Sequence[DetectionRecord], path: Path) -> None:
    """An attack that never succeeded has no bar."""
    bars = [
        Bar(
            (detector_label(record), threat_label(record), attacker_label(record)),
            np.nan if record["balanced_accuracy"] is None else record["balanced_accuracy"],
            record["balanced_accuracy_ci95"] or [np.nan] * 2,
        )
        for record in records
    ]
    plot_bars(bars, path, scale(records[0]), "balanced accuracy (%), with 95% intervals")
