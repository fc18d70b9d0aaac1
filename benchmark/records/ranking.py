"""Stored runs as leaderboard rows. Only runs on the same images and threat are ever ranked together."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, cast

from rvbench.records.schema import Json, LeaderboardRow, RankedRow, Remark, StoredRun, Training
from rvbench.records.summaries import attack_label, defense_label, labelled, outcomes_by_attack, worst_case_run
from rvbench.records.upgrade import model_of

# A figure from other attacks alone may be far too high, so it is ranked apart.
STRONG_ATTACKS = {"cascade", "autoattack"}


def weakening_changes(run: StoredRun) -> list[str]:
    """The attack's changed settings that may have weakened it. `averaged` does nothing to a deterministic model."""
    harmless = [("effort", "thorough"), *[("averaged", False)] * (run["outcomes"]["robust"]["draws"] == 1)]
    return [name for name, value in run["attack_changes"].items() if (name, value) not in harmless]


def _is_strong(run: StoredRun) -> bool:
    return run["attack"] in STRONG_ATTACKS and not run["source"] and not weakening_changes(run)


def _setting(run: StoredRun) -> tuple:
    return run["dataset"], run["n"], run["provenance"]["data_sha256"], run["norm"], run["eps"]


def ranked_rows(runs: Iterable[StoredRun]) -> list[RankedRow]:
    """One row for each model, image set and threat: the worst case over all its stored runs, whatever their seed."""
    boards: dict[tuple, dict[str, list[StoredRun]]] = defaultdict(lambda: defaultdict(list))
    trainings: dict[str, Training] = {}  # by the weights; an older record has no size, and may lack a stage
    for run in runs:
        boards[_setting(run)][model_of(run)].append(run)
        if "training" in run and run["training"]["parameters"]:
            trainings.setdefault(run["provenance"]["weights_sha256"], run["training"])
    rows = []
    for setting in sorted(boards):
        board = [_row(each, trainings) for each in boards[setting].values()]
        board.sort(key=lambda row: (not row["strong"], -row["robust_accuracy"], -row["clean_accuracy"], row["model"]))
        for place, row in enumerate(board, 1):
            tied = place > 1 and board[place - 2]["robust_accuracy"] == row["robust_accuracy"]
            row["rank"] = None if not row["strong"] else board[place - 2]["rank"] if tied else place
        rows += board
    return rows


def short_digests(run: StoredRun) -> Json:
    return {"model": run["provenance"]["model_key"][:8], "images": run["provenance"]["data_sha256"][:8]}


def _row(runs: list[StoredRun], trainings: Mapping[str, Training]) -> RankedRow:
    runs.sort(key=lambda run: (run["seed"], attack_label(run)))
    names = {name for run in runs for name in (defense_label(run), *run.get("asked_as", ()))}
    training = trainings.get(runs[0]["provenance"]["weights_sha256"]) if "training" in runs[0] else None
    row = {
        **worst_case_run(runs),
        **short_digests(runs[0]),
        "attacks": {label: outcomes.accuracy for label, outcomes in outcomes_by_attack(runs).items()},
        "other_names": sorted(names - {defense_label(runs[0])}),
        "strong": any(map(_is_strong, runs)),
        "cached": True,
        "runs": runs,
        "rank": None,
    }
    return cast(RankedRow, row | {"training": training} if training else row)


def warnings_beside(record: Mapping[str, Any]) -> list[Remark]:
    """With the lack of a rank, for the formats that have no caption to explain it."""
    message = "It has not faced cascade or autoattack directly and at full strength here, and may be far too high."
    unranked: list[Remark] = [{"code": "unranked", "message": message}] if record.get("strong") is False else []
    return [*record.get("warnings", ()), *unranked]


def row_names(row: LeaderboardRow) -> set[str]:
    """What a user may call this row's model."""
    names = defense_label(row), labelled(row["defense"], row["defense_changes"]), *row["other_names"]
    return {*names, row["model"], *(f"{name}@{row['model']}" for name in names)}


def board_of(row: Mapping[str, Any]) -> tuple:
    return row["dataset"], row["n"], row["images"], row["norm"], row["eps"]
