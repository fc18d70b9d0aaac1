"""The certificates of a smoothed model. One stored radius for each image answers at every threat."""

from typing import Any

import numpy as np

from rvbench.records.distances import accuracy_curve


def proven_radii(record: Any) -> np.ndarray:
    return np.array([radius or 0.0 for radius in record["radius"]])


def at_radius(record: Any, eps: float) -> Any:
    """The clean accuracy is the smoothed model's too, with an abstention as a mistake."""
    clean, certified = (accuracy_curve(proven_radii(record), [radius])[0] for radius in (0, eps))
    return record | {
        "eps": eps,
        "clean_accuracy": clean["robust_accuracy"],
        "clean_ci95": clean["ci95"],
        "certified_accuracy": certified["robust_accuracy"],
        "certified_ci95": certified["ci95"],
    }
