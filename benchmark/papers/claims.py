"""Verdicts on a paper's claims, from comparisons that are paired by image. Free of torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

from rvbench.papers.experiment import ATTACKED, Claim, TableCell, by_threat, worst_case_label
from rvbench.papers.results import Results, Value
from rvbench.records.statistics import paired_difference

HOLDS, FAILS, UNDECIDED, NOT_RUN = "holds", "fails", "undecided", "not run"

CAVEAT = (
    "A verdict is about this scale alone: a small-scale result neither confirms nor refutes a full-scale one. "
    "With one training seed, the intervals cover the choice of test images but not the noise of training."
)


@dataclass(frozen=True)
class Verdict:
    word: str
    difference: float | None = None  # of the comparison that is least in the claim's favour
    interval: tuple[float, float] | None = None
    where: str = ""


def difference(pairs: Sequence[tuple[Value, Value]], comparisons: int = 1) -> tuple[float, tuple[float, float]]:
    """First minus second, with an interval that holds at 95% for all of `comparisons` at once (Bonferroni).

    Several pairs are training seeds. Student's interval over them then adds in quadrature to that over the images.
    """
    tail, leverage = 1 - 0.025 / comparisons, max(value.leverage for pair in pairs for value in pair)
    scores = np.array([[value.per_image for value in pair] for pair in pairs])
    mean, (low, high) = paired_difference(*scores.mean(0) / leverage)
    centre, half = leverage * (low + high) / 2, leverage * (high - low) / 2 * ndtri(tail) / ndtri(0.975)
    if len(pairs) > 1:
        by_seed = (scores[:, 0] - scores[:, 1]).mean(1)
        half = np.hypot(half, stdtrit(len(pairs) - 1, tail) * by_seed.std(ddof=1) / np.sqrt(len(pairs)))
    return leverage * mean, (float(max(-1, centre - half)), float(min(1, centre + half)))


def verdict(results: Results, claim: Claim, *, worst: bool) -> Verdict:
    """It holds if every comparison does. It fails if one goes the other way, allowing for how many there are."""
    compared = {}
    for where, pairs in _comparisons(results, claim, worst).items():
        values = [(_value(results, first, worst), _value(results, second, worst)) for first, second in pairs]
        found = [(first, second) for first, second in values if first and second]
        if len(found) < len(values):
            return Verdict(NOT_RUN)
        compared[where] = found
    defined = {
        where: pairs
        for where, pairs in compared.items()
        if all(value.per_image is not None and value.images == pairs[0][0].images for pair in pairs for value in pair)
    }
    if not defined:
        return Verdict(UNDECIDED)
    highs = {where: difference(pairs, len(defined))[1][1] for where, pairs in defined.items()}
    if min(highs.values()) < -claim.margin:
        where = min(highs, key=highs.__getitem__)
        return Verdict(FAILS, *difference(defined[where]), where)
    where = min(defined, key=lambda each: difference(defined[each])[1][0])
    mean, interval = difference(defined[where])
    holds = interval[0] > -claim.margin and len(defined) == len(compared)
    return Verdict(HOLDS if holds else UNDECIDED, mean, interval, where)


def claimed_cells(results: Results, claim: Claim) -> dict[str, list[TableCell]]:
    """By the paper's name for the row: those of `first`, then those of `second`."""
    exhibit = results.paper.exhibits[claim.exhibit]
    rows = {row["label"]: row for row in exhibit.rows}
    columns = [column for column in exhibit.columns if not claim.columns or column["label"] in claim.columns]
    return {
        label: list(dict.fromkeys(exhibit.cell(rows[label], column, results.scale) for column in columns))
        for label in dict.fromkeys([*claim.first, *(claim.second or rows)])
    }


def _comparisons(
    results: Results, claim: Claim, worst: bool
) -> dict[str, list[tuple[list[TableCell], list[TableCell]]]]:
    """Under a name for each comparison, the cells of its two sides for each training seed."""
    rows = [_grouped(cells, worst) for cells in claimed_cells(results, claim).values()]
    firsts, seconds = rows[: len(claim.first)], rows[len(claim.first) :]
    comparisons = {}
    for index, group in enumerate(firsts[0]):
        column = worst_case_label(group) if worst and group[0].spec.kind in ATTACKED else group[0].column
        if len(firsts) > 1:
            comparisons[column] = [(one[index], other[index]) for one, other in zip(firsts, seconds, strict=True)]
        else:
            comparisons |= {f"{other[index][0].row}, {column}": [(group, other[index])] for other in seconds}
    return comparisons


def _grouped(cells: Sequence[TableCell], worst: bool) -> list[list[TableCell]]:
    return by_threat(cells) if worst else [[cell] for cell in cells]


def _value(results: Results, cells: Sequence[TableCell], worst: bool) -> Value | None:
    specs = [cell.spec for cell in cells]
    return results.worst_case(specs) if worst and specs[0].kind in ATTACKED else results.under_protocol(*specs)
