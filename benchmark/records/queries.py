"""Figures from the queries that broke each image: 0 where it is wrong when clean, and None where it withstood all."""

import statistics
from bisect import bisect_right
from collections.abc import Iterable, Sequence

from rvbench.records.schema import Json
from rvbench.records.statistics import accuracy_interval


def query_fields(used: Sequence[int | None], budget: int) -> Json:
    """The median is that of the successes, as papers give it."""
    steps = [first * 10**power for power in range(len(str(budget))) for first in (1, 3)]
    successes = [count for count in used if count]
    return {
        "median_queries": statistics.median(successes) if successes else None,
        "query_curve": success_curve(used, [*(step for step in steps if step < budget), budget]),
        "queries_used": list(used),
    }


def success_curve(used: Sequence[int | None], budgets: Iterable[int]) -> list[Json]:
    """As shares of the images that are right when clean."""
    successes, attacked = sorted(filter(None, used)), len(used) - used.count(0)
    rates = {budget: bisect_right(successes, budget) / attacked for budget in budgets} if attacked else {}
    return [
        {"queries": budget, "success_rate": rate, "ci95": list(accuracy_interval(rate, attacked))}
        for budget, rate in rates.items()
    ]
