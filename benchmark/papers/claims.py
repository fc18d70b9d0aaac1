"""Verdicts on a paper's claims, from comparisons that are paired by image. Free of torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri, stdtrit

from rvbench.papers.cells import ATTACKED, TableCell, by_threat
from rvbench.papers.evidence import inactivity, measure_name, near_chance, seed_spread
from rvbench.papers.experiment import Claim, Paper
from rvbench.papers.results import Results, Value
from rvbench.records.statistics import paired_difference

HOLDS, FAILS, UNDECIDED, NOT_TESTED, NOT_RUN = "holds", "fails", "undecided", "not tested", "not run"

CAVEAT = (
    "A verdict is about this scale alone: a small-scale result neither confirms nor refutes a full-scale one. "
    "A claim is not tested if its models are near chance, if its method is not shown to have been active, or if a "
    "departure from the paper could explain the result. "
    "With one training seed, a difference must also exceed the spread between seeds."
)


@dataclass(frozen=True)
class Verdict:
    word: str
    difference: float | None = None  # of the comparison that is least in the claim's favour; above 0 favours it
    interval: tuple[float, float] | None = None
    method: str = ""
    rival: str = ""
    measure: str = ""
    reason: str = ""  # why it is not tested or undecided, or how much of it has been run


@dataclass(frozen=True)
class Comparison:
    """Each side has, for each training seed, the cells that give its figure."""

    first: Sequence[Sequence[TableCell]]
    second: Sequence[Sequence[TableCell]]

    def names(self, paper: Paper) -> tuple[str, str]:
        return paper.name_of(self.first[0][0]), paper.name_of(self.second[0][0])


Compared = tuple[Comparison, list[tuple[Value, Value]]]  # with both sides' figures for each training seed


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
    """It holds if every comparison does. It fails if one goes the other way, allowing for how many there are.

    A rival that is near chance can only keep the claim from being tested: beating it shows nothing. Likewise, a claim
    can fail before all its comparisons have been run, but cannot get any other verdict.
    """
    planned, compared = _comparisons(results, claim, worst), compared_pairs(results, claim, worst=worst)
    if not compared:
        return Verdict(NOT_RUN)
    missing = len(planned) - len(compared)
    found = _judged(results, claim, compared, missing, worst)
    if not missing:
        return found
    if found.word != FAILS:
        return Verdict(NOT_RUN)
    return replace(found, reason=f"{len(compared)} of its {len(planned)} comparisons have been run")


def compared_pairs(results: Results, claim: Claim, *, worst: bool) -> list[Compared]:
    """The comparisons that have been run."""
    compared = []
    for each in _comparisons(results, claim, worst):
        values = [[_value(results, cells, worst) for cells in side] for side in (each.first, each.second)]
        pairs = [(first, second) for first, second in zip(*values, strict=True) if first and second]
        if len(pairs) == len(each.first):
            compared.append((each, pairs))
    return compared


def _judged(results: Results, claim: Claim, compared: Sequence[Compared], missing: int, worst: bool) -> Verdict:
    rows = claimed_cells(results, claim)
    weak = {
        (cells[0].row, dataset): near_chance(results, [cell for cell in cells if cell.spec.dataset == dataset])
        for cells in rows.values()
        for dataset in dict.fromkeys(cell.spec.dataset for cell in cells)
    }

    def weakness(each: Comparison) -> str:
        reasons = [weak[cell.row, cell.spec.dataset] for cell, *_ in (*each.first, *each.second)]
        return next(filter(None, [*reasons, results.confound(each.first[0])]), "")

    tested = [(each, pairs) for each, pairs in compared if not weakness(each)]
    too_weak = next(filter(None, (weakness(each) for each, _ in compared)), "")
    ours = [cell for each, _ in compared for cells in each.first for cell in cells if cell.planned]
    inactive = inactivity(results, claim, ours)
    if inactive or not tested:
        return Verdict(NOT_TESTED, reason="; ".join(filter(None, [too_weak, inactive])))
    found = _decided(results, claim, tested, missing, worst)
    return Verdict(NOT_TESTED, reason=too_weak) if too_weak and found.word != FAILS else found


def _decided(results: Results, claim: Claim, tested: Sequence[Compared], missing: int, worst: bool) -> Verdict:
    defined = [
        (each, pairs)
        for each, pairs in tested
        if all(value.per_image is not None and value.images == pairs[0][0].images for pair in pairs for value in pair)
    ]
    if not defined:
        return Verdict(UNDECIDED)
    kinds = {each.first[0][0].spec.kind for each, _ in defined}
    spreads = {kind: seed_spread(results, kind) if len(claim.first) == 1 else 0.0 for kind in kinds}
    found = []
    for each, pairs in defined:
        spec, (mean, interval) = each.first[0][0].spec, difference(pairs)
        against = difference(pairs, len(defined) + missing)[1][1] < -claim.margin
        in_favour = interval[0] > -claim.margin
        word, reason = FAILS if against else HOLDS if in_favour else UNDECIDED, ""
        if word != UNDECIDED and abs(mean + claim.margin) <= spreads[spec.kind]:
            word, reason = UNDECIDED, f"another training seed could move it by {100 * spreads[spec.kind]:.1f} points"
        elif word == HOLDS and len(defined) < len(tested):
            word, reason = UNDECIDED, "another comparison is undefined"
        found.append(Verdict(word, mean, interval, *each.names(results.paper), measure_name(spec, worst=worst), reason))
    return min(found, key=lambda each: ((FAILS, UNDECIDED, HOLDS).index(each.word), each.interval))


def claims_at(results: Results) -> list[Claim]:
    """Those that the profile sets out to test."""
    return [
        claim
        for claim in results.paper.claims
        if results.scale.profile in (claim.profiles or results.paper.images) and _comparisons(results, claim, False)
    ]


def claimed_cells(results: Results, claim: Claim) -> dict[str, list[TableCell]]:
    """By the paper's name for the row: those of `first`, then those of `second`."""
    exhibit = results.paper.exhibits[claim.exhibit]
    rows = {row["label"]: row for row in exhibit.rows}
    columns = [column for column in exhibit.columns if not claim.columns or column["label"] in claim.columns]
    return {
        label: list(dict.fromkeys(exhibit.cell(rows[label], column, results.scale) for column in columns))
        for label in dict.fromkeys([*claim.first, *(claim.second or rows)])
    }


def _comparisons(results: Results, claim: Claim, worst: bool) -> list[Comparison]:
    """Those whose two sides the profile runs."""
    rows, seeds = [_grouped(cells, worst) for cells in claimed_cells(results, claim).values()], len(claim.first)
    comparisons = []
    for index in range(len(rows[0])):
        first, *rivals = ([row[index] for row in rows[start : start + seeds]] for start in range(0, len(rows), seeds))
        comparisons += [
            Comparison(first, second)
            for second in rivals
            if all(any(cell.planned for cell in cells) for cells in (*first, *second))
        ]
    return comparisons


def _grouped(cells: Sequence[TableCell], worst: bool) -> list[list[TableCell]]:
    return by_threat(cells) if worst else [[cell] for cell in cells]


def _value(results: Results, cells: Sequence[TableCell], worst: bool) -> Value | None:
    spec = cells[0].spec
    return results.worst_case(cells) if worst and spec.kind in ATTACKED else results.under_protocol(spec)
