"""Per-sample readings of a guarded classifier, and the detection figures that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rvbench.records.schema import Json
from rvbench.records.statistics import accuracy_interval


@dataclass(frozen=True)
class DetectorScores:
    """For one point of each image and each draw (n, draws): is it misclassified, and how loud is the alarm?"""

    wrong: np.ndarray
    alarm: np.ndarray

    @property
    def fooled(self) -> np.ndarray:
        """On most draws: one unlucky draw is not a successful attack."""
        return self.wrong.mean(1) > 0.5

    @property
    def evasion(self) -> np.ndarray:
        """The share of draws on which the point is both misclassified and accepted."""
        return (self.wrong & (self.alarm <= 0)).mean(1)

    def to_json(self) -> Json:
        return {"wrong": self.wrong.astype(int).tolist(), "alarm": self.alarm.tolist()}


def attackers_choice(candidates: Sequence[DetectorScores]) -> np.ndarray:
    """For each image, the candidate that evades most often; failing that a misclassified one; then the quietest."""
    criteria = [[each.alarm.mean(1), -each.fooled.astype(float), -each.evasion] for each in candidates]
    return np.lexsort(np.array(criteria).transpose(1, 2, 0))[:, 0]


def auroc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """The chance that a positive scores above a negative, with ties counted as half."""
    from scipy.stats import mannwhitneyu  # it takes a second to import, and reports never need it

    wins = mannwhitneyu(positives.ravel(), negatives.ravel(), method="asymptotic").statistic
    return float(wins / (positives.size * negatives.size))


def auroc_interval(area: float, positives: int, negatives: int) -> tuple[float, float]:
    """Newcombe's score interval with Hanley and McNeil's variance, which does not collapse at an area of 0 or 1."""
    from scipy.optimize import brentq

    def excess(true: float) -> float:
        spread = 1 + ((positives + negatives) / 2 - 1) * ((1 - true) / (2 - true) + true / (1 + true))
        return (true - area) ** 2 - 1.959964**2 * true * (1 - true) * spread / (positives * negatives)

    inside = min(max(area, 1e-12), 1 - 1e-12)
    return float(brentq(excess, 0, inside)), float(brentq(excess, inside, 1))


def mean_of_two(first: float, first_n: int, second: float, second_n: int) -> tuple[float, tuple[float, float]]:
    """The mean of two shares. On each side, the distances to their own exact bounds add in quadrature."""
    bounds = np.array([accuracy_interval(first, first_n), accuracy_interval(second, second_n)])
    below, above = np.linalg.norm(bounds - [[first], [second]], axis=0) / 2
    mean = (first + second) / 2
    return mean, (float(mean - below), float(mean + above))


def detection_fields(clean: DetectorScores, attacked: DetectorScores) -> Json:
    """Negatives are all clean images. Positives are the misclassified points of images that were right when clean."""
    right = ~clean.fooled
    positives = attacked.alarm[right & attacked.fooled]
    n, n_attacked, n_successful = len(right), int(right.sum()), len(positives)
    false_positives = float((clean.alarm > 0).mean())
    figures = {"false_positive_rate": (false_positives, accuracy_interval(false_positives, n))}
    if n_attacked:
        evasion = float(attacked.evasion[right].mean())
        figures["evasion_rate"] = evasion, accuracy_interval(evasion, n_attacked)
    if n_successful:
        detected, area = float((positives > 0).mean()), auroc(positives, clean.alarm)
        figures["detection_rate"] = detected, accuracy_interval(detected, n_successful)
        figures["balanced_accuracy"] = mean_of_two(detected, n_successful, 1 - false_positives, n)
        figures["auroc"] = area, auroc_interval(area, n_successful, n)
    fields: Json = {"n_attacked": n_attacked, "n_successful": n_successful}
    for name in ("balanced_accuracy", "auroc", "detection_rate", "false_positive_rate", "evasion_rate"):
        value, interval = figures.get(name, (None, None))
        fields |= {name: value, f"{name}_ci95": interval and list(interval)}
    return fields
