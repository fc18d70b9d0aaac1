from collections.abc import Callable, Iterable
from typing import Any

from rvbench.api.keywords import public
from rvbench.api.leaderboard import matching, rows_of, stored_in
from rvbench.core.errors import UserError, unknown_name
from rvbench.core.keys import digest
from rvbench.options import Options
from rvbench.records.comparisons import robust_comparison, transfer_comparison
from rvbench.records.naming import with_stored_names
from rvbench.records.ranking import board_of, row_names
from rvbench.records.schema import Comparison
from rvbench.records.summaries import attack_label, defense_label


@public("first", "second", "results")
def compare(options: Options) -> list[Comparison]:
    """First minus second, paired by image, wherever the store has both under the same attacks, images and threat."""
    first, second, measure, store = options["first"], options["second"], options["measure"], stored_in(options)
    runs, transfers = matching(store, ("runs", "transfers"), options)
    rows, transfers = rows_of(runs, store), list(map(_as_row, with_stored_names(transfers, store)))
    for name in (first, second):
        if not any(name in row_names(row) for row in [*rows, *transfers]):
            known = (each for row in [*rows, *transfers] for each in (defense_label(row), *row["other_names"]))
            raise unknown_name("stored model", name, known)
    records = []
    if measure != "transfer":
        pairs = _pairs(first, second, rows, board_of)
        records += [robust_comparison(*each) for each in pairs if each[0][0]["attacks"].keys() & each[0][1]["attacks"]]
    if measure != "robust":
        records += [transfer_comparison(*each) for each in _pairs(first, second, transfers, _setting_of)]
    if not records:
        raise UserError(
            f"{first} and {second} have no attack in common on the same images and threat, so they cannot be paired. "
            "Run both with the same --attack, --dataset, --n, --norm and --eps."
        )
    return records


def _as_row(transfer: Any) -> Any:
    origin = transfer["provenance"]
    return transfer | {
        "model": digest(origin["weights_sha256"])[:8],
        "images": origin["data_sha256"],
        "other_names": [],
    }


def _setting_of(transfer: Any) -> tuple:
    return *board_of(transfer), attack_label(transfer), transfer["seed"]


def _pairs(first: str, second: str, rows: list[Any], setting_of: Callable[[Any], tuple]) -> list[tuple[Any, Any]]:
    """The two rows and their names, for each setting that both have."""
    firsts, seconds = (_by_setting(name, rows, setting_of) for name in (first, second))
    return [
        ((firsts[key], seconds[key]), (_label(first, firsts[key]), _label(second, seconds[key])))
        for key in sorted(firsts.keys() & seconds.keys())
    ]


def _by_setting(name: str, rows: Iterable[Any], setting_of: Callable[[Any], tuple]) -> dict[tuple, Any]:
    found: dict[tuple, Any] = {}
    for row in rows:
        if name in row_names(row) and (other := found.setdefault(setting_of(row), row))["model"] != row["model"]:
            raise UserError(f"Several models are called {name}. Say which: {other['model']} or {row['model']}.")
    return found


def _label(name: str, row: Any) -> str:
    return name if name in row["other_names"] else defense_label(row)
