"""Where each row of a ranking stands among the rows that are shown with it, and how sure that is."""

from collections.abc import Sequence
from dataclasses import dataclass

from rvbench.records.schema import Json
from rvbench.records.statistics import paired_difference
from rvbench.records.summaries import robust_outcomes


@dataclass(frozen=True)
class Gap:
    """How far a row is behind another, paired by image."""

    model: str  # the row that is ahead
    rank: int
    share: float
    interval: tuple[float, float]

    @property
    def is_clear(self) -> bool:
        return self.interval[0] > 0


@dataclass(frozen=True)
class Standing:
    rank: int
    gaps: Sequence[Gap]  # to the first row, and to the row just above if that is another

    @property
    def close_to(self) -> Gap | None:
        return next((gap for gap in self.gaps if not gap.is_clear), None)


def standings(rows: Sequence[Json]) -> dict[str, Standing]:
    """The standing of each ranked row, under its model's digest. The rows come in the order of their ranks."""
    ranked = [row for row in rows if row["rank"]]
    scores = [robust_outcomes(row).per_sample for row in ranked]
    ranks: list[int] = []
    found = {}
    for index, row in enumerate(ranked):
        is_tied = index > 0 and ranked[index - 1]["rank"] == row["rank"]
        ranks.append(ranks[-1] if is_tied else index + 1)
        gaps = [
            Gap(ranked[ahead]["model"], ranks[ahead], *paired_difference(scores[ahead], scores[index]))
            for ahead in (sorted({0, index - 1}) if index else ())
        ]
        found[row["model"]] = Standing(ranks[-1], gaps)
    return found
