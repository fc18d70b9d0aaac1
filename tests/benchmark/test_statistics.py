import numpy as np
import pytest
from scipy.stats import binomtest

from rvbench.records.outcomes import Outcomes, worst_case
from rvbench.records.statistics import accuracy_interval, paired_difference


@pytest.mark.parametrize(("right", "n"), [(0, 10), (3, 10), (10, 10), (267, 500), (1, 1)])
def test_intervals_are_clopper_pearson(right, n):
    assert accuracy_interval(right / n, n) == pytest.approx(tuple(binomtest(right, n).proportion_ci()))


def test_paired_difference_by_hand():
    first, second = np.repeat([1, 1, 0, 0], [50, 12, 4, 32]), np.repeat([1, 0, 1, 0], [50, 12, 4, 32])
    half_width = 1.959964 * np.sqrt((0.13 + 0.05 - 0.08**2) / 100)
    difference, interval = paired_difference(first, second)
    assert (difference, *interval) == pytest.approx((8 / 98, 0.08 - half_width, 0.08 + half_width))


def test_the_deterministic_worst_case_is_the_intersection():
    rng = np.random.default_rng(0)
    for _ in range(20):
        survived = (rng.random((3, 30)) < 0.8).astype(np.uint8)
        assert (worst_case(Outcomes(row, row) for row in survived).score == survived.all(0)).all()


def test_the_randomised_worst_case_does_not_collect_unlucky_draws():
    rng = np.random.default_rng(0)
    attacks = [Outcomes(*rng.binomial(32, 0.5, (2, 5000)).astype(np.uint8), 32) for _ in range(8)]
    assert np.min([attack.per_sample for attack in attacks], 0).mean() < 0.39
    assert worst_case(attacks).accuracy == pytest.approx(0.5, abs=0.005)
    stored = Outcomes.from_json(attacks[0].to_json())
    assert (stored.score == attacks[0].score).all() and (stored.selection == attacks[0].selection).all()
