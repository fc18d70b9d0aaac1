"""Figures that follow from stored outcomes alone: the union of threats, and each class."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rvbench.records.outcomes import Outcomes
from rvbench.records.schema import Json, StoredRun
from rvbench.records.summaries import accuracy_fields, robust_outcomes, worst_case_run

UNION = "union"


def union_run(runs: Sequence[StoredRun]) -> Any:
    """The per-image worst case of one model's runs under several threats. It has no single norm or radius."""
    threats = [{"norm": run["norm"], "eps": run["eps"]} for run in runs]
    return {**worst_case_run(runs), "norm": UNION, "eps": None, "threats": threats}


def by_class(run: StoredRun, labels: np.ndarray, names: Sequence[str]) -> Json:
    """Of the classes that have images. Where several are worst, the first is named."""
    clean, robust = Outcomes.from_json(run["outcomes"]["clean"]), robust_outcomes(run)
    classes: list[Json] = []
    for label in np.unique(labels).tolist():
        rows = labels == label
        classes.append(
            {
                "label": label,
                "name": names[label] if label < len(names) else str(label),
                "n": int(rows.sum()),
                "clean_accuracy": clean[rows].accuracy,
                "clean_ci95": accuracy_fields(clean[rows])["ci95"],
                **accuracy_fields(robust[rows]),
            }
        )
    return {"per_class": classes, "worst_class": min(classes, key=lambda each: each["robust_accuracy"])["label"]}
