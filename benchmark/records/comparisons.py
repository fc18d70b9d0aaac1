"""Paired differences between two stored models, with what a reader should know before quoting them."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from rvbench.core.radius import format_eps
from rvbench.records.outcomes import Outcomes
from rvbench.records.schema import Comparison, Json, RankedRow, Remark
from rvbench.records.statistics import paired_difference
from rvbench.records.summaries import attack_label, worst_case_run
from rvbench.records.training import described
from rvbench.records.transfers import between_members, per_image

Names = tuple[str, str]


def robust_comparison(rows: tuple[RankedRow, RankedRow], names: Names) -> Comparison:
    # An attack that only one of them faced would count against that one.
    shared = [attack for attack in rows[0]["attacks"] if attack in rows[1]["attacks"]]
    worst = [worst_case_run([run for run in row["runs"] if attack_label(run) in shared]) for row in rows]
    record = _heading(rows, names, "robust", shared)
    for kind in ("robust", "clean"):
        record |= _figures(kind, [Outcomes.from_json(run["outcomes"][kind]).per_sample for run in worst])
    for name, row, compared in zip(names, rows, worst, strict=True):
        if row["robust_accuracy"] < compared["robust_accuracy"]:
            others = ", ".join(attack for attack in row["attacks"] if attack not in shared)
            message = (
                f"At {row['norm']} {format_eps(row['eps'])}, the store has {row['robust_accuracy']:.1%} for {name}, "
                f"not {compared['robust_accuracy']:.1%}, from {others}. Run that on both models to count it."
            )
            record["warnings"].append({"code": "lower_figure_left_out", "message": message})
    return cast(Comparison, record)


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
    record = {"first": names[0], "second": names[1], "measure": measure, "attacks": attacks}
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
