"""Figures that follow from the outcomes of a transfer."""

from collections.abc import Sequence

import numpy as np

from rvbench.records.outcomes import Outcomes
from rvbench.records.schema import Json
from rvbench.records.statistics import accuracy_interval


def per_image(outcomes: Sequence[Sequence[Json]]) -> np.ndarray:
    """By the member attacked, the member tested and the image."""
    return np.array([[Outcomes.from_json(cell).per_sample for cell in row] for row in outcomes])


def between_members(scores: np.ndarray) -> np.ndarray:
    """The mean of the entries off the diagonal."""
    return scores[~np.eye(len(scores), dtype=bool)].mean(0)


def success_fields(outcomes: Sequence[Sequence[Json]], clean: Sequence[Outcomes]) -> Json:
    """The measure of the DVERGE paper: how often an attack succeeds on the images that all members get right."""
    all_right = np.all([each.per_sample == 1 for each in clean], axis=0)
    if not (count := int(all_right.sum())):
        return {"n_all_right": 0, "success_matrix": None, "success_rate": None, "success_ci95": None}
    matrix = (1 - per_image(outcomes)[..., all_right]).mean(2)
    rate = float(between_members(matrix))
    return {
        "n_all_right": count,
        "success_matrix": matrix.tolist(),
        "success_rate": rate,
        "success_ci95": list(accuracy_interval(rate, count)),
    }
