from typing import cast

from rvbench.api.keywords import Location, public
from rvbench.api.leaderboard import stored_rows
from rvbench.core.errors import UserError, unknown_name
from rvbench.records.outcomes import Outcomes
from rvbench.records.ranking import board_of, row_names
from rvbench.records.schema import Comparison, Json, RankedRow
from rvbench.records.statistics import paired_difference
from rvbench.records.summaries import attack_label, defense_label, worst_case_run


@public
def compare(
    first: str,
    second: str,
    results: Location,
    *,
    dataset: str | None = None,
    norm: str | None = None,
    eps: str | float | None = None,
) -> list[Comparison]:
    """First minus second, paired by image, wherever the store has both under the same attacks, images and threat."""
    rows = stored_rows(results, dataset, norm, eps)
    firsts, seconds = (_by_board(name, rows) for name in (first, second))
    pairs = [(firsts[board], seconds[board]) for board in firsts if board in seconds]
    records = [
        _difference(one, other, _label(first, one), _label(second, other))
        for one, other in pairs
        if one["attacks"].keys() & other["attacks"].keys()
    ]
    if not records:
        raise UserError(
            f"{first} and {second} have no attack in common on the same images and threat, so they cannot be paired. "
            "Run both with the same --attack, --dataset, --n, --norm and --eps."
        )
    return records


def _by_board(name: str, rows: list[RankedRow]) -> dict[tuple, RankedRow]:
    found: dict[tuple, RankedRow] = {}
    for row in rows:
        if name in row_names(row) and (other := found.setdefault(board_of(row), row)) is not row:
            raise UserError(f"Several models are called {name}. Say which: {other['model']} or {row['model']}.")
    if not found:
        raise unknown_name(
            "stored model", name, (known for row in rows for known in (defense_label(row), *row["other_names"]))
        )
    return found


def _label(name: str, row: RankedRow) -> str:
    return name if name in row["other_names"] else defense_label(row)


def _difference(first: RankedRow, second: RankedRow, first_name: str, second_name: str) -> Comparison:
    # An attack that only one of them faced would count against that one.
    shared = [attack for attack in first["attacks"] if attack in second["attacks"]]
    record: Json = {"first": first_name, "second": second_name, "attacks": shared}
    record |= {"dataset": first["dataset"], "n": first["n"], "norm": first["norm"], "eps": first["eps"]}
    worst = [worst_case_run([run for run in row["runs"] if attack_label(run) in shared]) for row in (first, second)]
    for kind, prefix in (("robust", ""), ("clean", "clean_")):
        one, other = (Outcomes.from_json(run["outcomes"][kind]) for run in worst)
        difference, interval = paired_difference(one.per_sample, other.per_sample)
        record |= {f"{kind}_accuracies": [one.accuracy, other.accuracy], f"{prefix}difference": difference}
        record[f"{prefix}ci95"] = list(interval)
    return cast(Comparison, record)
