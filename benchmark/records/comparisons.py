"""Paired differences between two stored models, with what a reader should know before quoting them."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from rvbench.core.radius import format_eps
from rvbench.records.outcomes import Outcomes
from rvbench.records.schema import Comparison, Json, RankedRow, Remark, StoredRun
from rvbench.records.statistics import paired_difference
from rvbench.records.summaries import attack_label, attack_version, by_attack, worst_case_run
from rvbench.records.training import described
from rvbench.records.transfers import between_members, per_image

Names = tuple[str, str]


def robust_comparison(rows: tuple[RankedRow, RankedRow], names: Names) -> Comparison:
    shared = [attack for attack in rows[0]["attacks"] if attack in rows[1]["attacks"]]
    counted = [_faced_by_both(row, other) for row, other in (rows, rows[::-1])]
    worst = list(map(worst_case_run, counted))
    record = _heading(rows, names, "robust", shared)
    for kind in ("robust", "clean"):
        record |= _figures(kind, [Outcomes.from_json(run["outcomes"][kind]).per_sample for run in worst])
    for name, row, runs, compared in zip(names, rows, counted, worst, strict=True):
        if row["robust_accuracy"] < compared["robust_accuracy"]:
            others = "; ".join(dict.fromkeys(_trial(run) for run in row["runs"] if run not in runs))
            message = (
                f"At {row['norm']} {format_eps(row['eps'])}, the store has {row['robust_accuracy']:.1%} for {name}, "
                f"not {compared['robust_accuracy']:.1%}, from {others}. Only what both models faced is compared."
            )
            record["warnings"].append({"code": "lower_figure_left_out", "message": message})
    return cast(Comparison, record)


def _faced_by_both(row: RankedRow, other: RankedRow) -> list[StoredRun]:
    """A run that only one model faced would count against it. So versions and seeds must match too, where any do."""
    theirs, runs = set(map(_trial, other["runs"])), []
    for attack, alike in by_attack(row["runs"]).items():
        if attack in other["attacks"]:
            runs += [run for run in alike if _trial(run) in theirs] or alike
    return runs


def _trial(run: StoredRun) -> str:
    return f"{attack_label(run)}, version {attack_version(run)}, seed {run['seed']}"


def transfer_comparison(pair: tuple[Json, Json], names: Names) -> Comparison:
    record = _heading(pair, names, "transfer", [attack_label(pair[0])])
    record |= _figures("robust", [between_members(per_image(each["outcomes"])) for each in pair])
    if all("member_clean_outcomes" in each for each in pair):
        record |= _figures("clean", [per_image([each["member_clean_outcomes"]])[0].mean(0) for each in pair])
    else:
        one, other = (float(np.mean(each["member_clean_accuracy"])) for each in pair)
        record |= {"clean_accuracies": [one, other], "clean_difference": one - other, "clean_ci95": None}
    return cast(Comparison, record)


def _heading(pair: Sequence[Mapping[str, Any]], names: Names, measure: str, attacks: list[str]) -> Json:
    record: Json = {"first": names[0], "second": names[1], "measure": measure, "attacks": attacks}
    record |= {"profiles": [None if each.get("own_model") else each["profile"] for each in pair]}
    warnings = _unlike(pair, names) + [
        {"code": warning["code"], "message": f"About {name}: {warning['message']}"}
        for name, each in zip(names, pair, strict=True)
        for warning in each["warnings"]
    ]
    return record | {key: pair[0][key] for key in ("dataset", "n", "norm", "eps")} | {"warnings": warnings}


def _figures(kind: str, scores: Sequence[np.ndarray]) -> Json:
    (difference, interval), prefix = paired_difference(*scores), "clean_" if kind == "clean" else ""
    accuracies = [float(each.mean()) for each in scores]
    return {f"{kind}_accuracies": accuracies, f"{prefix}difference": difference, f"{prefix}ci95": list(interval)}


def _unlike(pair: Sequence[Mapping[str, Any]], names: Names) -> list[Remark]:
    one, other = (described(each["training"]) if "training" in each else {} for each in pair)
    differences = [
        f"{names[0]} has {one[aspect]}; {names[1]} has {other[aspect]}."
        for aspect in one
        if other.get(aspect, one[aspect]) != one[aspect]
    ]
    message = " ".join(["They were trained differently, so the difference may not be due to the method.", *differences])
    return [{"code": "trained_differently", "message": message}] if differences else []
