"""Which of an attack's points outlive its shard. All of them take much memory, and a picture needs only a few."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

EXAMPLES = 8


class Keep(IntEnum):
    NOTHING = 0
    EXAMPLES = 1
    ALL = 2


class Harmed(NamedTuple):
    change: float  # of the share of draws that the model withstands
    row: int
    point: Tensor


def most_harmed(candidates: Iterable[Harmed]) -> list[Harmed]:
    """Each image at most once."""
    chosen: dict[int, Harmed] = {}
    for each in sorted(candidates, key=lambda each: each[:2]):
        chosen.setdefault(each.row, each)
    return [each._replace(point=each.point.clone()) for each in list(chosen.values())[:EXAMPLES]]
