"""95% intervals."""

import numpy as np
from scipy.special import betaincinv


def accuracy_interval(accuracy: float, n: int) -> tuple[float, float]:
    """Clopper and Pearson's exact interval. It is conservative for the mean scores of a randomised model."""
    right = accuracy * n
    low = betaincinv(right, n - right + 1, 0.025) if accuracy > 0 else 0.0
    high = betaincinv(right + 1, n - right, 0.975) if accuracy < 1 else 1.0
    return float(low), float(high)


def paired_difference(first: np.ndarray, second: np.ndarray) -> tuple[float, tuple[float, float]]:
    """The mean of first - second over the same samples, with Bonett and Price's interval.

    That is a Wald interval after adding one sample in favour of each side, so it never collapses to a point.
    """
    differences = first.astype(float) - second
    adjusted = np.append(differences, [1.0, -1.0])
    half_width = 1.959964 * adjusted.std() / np.sqrt(len(adjusted))
    low, high = np.clip([adjusted.mean() - half_width, adjusted.mean() + half_width], -1, 1)
    return float(differences.mean()), (float(low), float(high))
