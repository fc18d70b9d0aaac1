"""Figures from minimal distances. JSON has no infinity, so a distance that was not found is None in a record."""

import math
from collections.abc import Iterable

import numpy as np
from scipy.special import bdtr

from rvbench.records.schema import Json
from rvbench.records.statistics import accuracy_interval


def finite(distance: float) -> float | None:
    return float(distance) if math.isfinite(distance) else None


def as_array(distances: Iterable[float | None]) -> np.ndarray:
    return np.array([math.inf if distance is None else distance for distance in distances])


def median_fields(distances: np.ndarray) -> Json:
    """The interval runs between two of the sorted distances, and holds for any distribution."""
    n, padded = len(distances), np.concatenate([[0], np.sort(distances), [math.inf]])
    rank = int((bdtr(np.arange(n), n, 0.5) <= 0.025).sum())
    return {"median": finite(np.median(distances)), "median_ci95": [finite(padded[rank]), finite(padded[-1 - rank])]}


def accuracy_curve(distances: np.ndarray, radii: Iterable[float]) -> list[Json]:
    accuracies = {eps: float((distances > eps).mean()) for eps in radii}
    return [
        {"eps": eps, "robust_accuracy": accuracy, "ci95": list(accuracy_interval(accuracy, len(distances)))}
        for eps, accuracy in accuracies.items()
    ]
