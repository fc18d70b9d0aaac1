"""What each kind of round and each move has cost and paid, and how that shares out the next passes."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise


@dataclass
class Account:
    share: float  # what it gets while nothing pays
    spent: float = 0.0
    recent_cost: float = 0.0
    recent_pay: float = 0.0

    def book(self, cost: float, pay: float, memory: float) -> None:
        self.spent += cost
        self.recent_cost, self.recent_pay = memory * self.recent_cost + cost, memory * self.recent_pay + pay

    def claim(self, images: float) -> float:
        """Its recent pay for a pass, and a hope of so many images that fades as it is tried."""
        return self.recent_pay / self.recent_cost + images * self.share / self.spent


def shared_out(moves: Mapping[str, Account], rows: int) -> dict[str, int]:
    """Each move's rows, by its recent pay for a row. One that has paid little keeps its share of the mean."""
    mean = (sum(each.recent_pay for each in moves.values()) + 0.5) / (
        sum(each.recent_cost for each in moves.values()) + 1
    )
    weights = [
        each.share ** (1 / (1 + each.recent_pay)) * (each.recent_pay + 1) / (each.recent_cost + 1 / mean)
        for each in moves.values()
    ]
    offset = random.random()  # so that a share of less than one row is met on average
    ends = [int(rows * total / sum(weights) + offset) for total in accumulate(weights[:-1])]
    counts = (end - start for start, end in pairwise([0, *ends, rows]))
    return {name: count for name, count in zip(moves, counts, strict=True) if count}
