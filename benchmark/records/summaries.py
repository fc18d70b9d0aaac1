"""Stored runs as the records that `--json` prints."""

from collections.abc import Sequence
from dataclasses import asdict

from rvbench.records.masking_checks import findings_between
from rvbench.records.outcomes import Outcomes, worst_case
from rvbench.records.statistics import accuracy_interval
from rvbench.records.store import Record

WORST_CASE = "worst_case"

_INTERNAL = ("outcomes", "provenance", "runs")
_OF_ONE_ATTACK = ("detector_ignored", "single_draws")  # weaknesses that another attack in the worst case makes up for


def robust_outcomes(run: Record) -> Outcomes:
    return Outcomes.from_json(run["outcomes"]["robust"])


def accuracy_fields(outcomes: Outcomes) -> Record:
    return {"robust_accuracy": outcomes.accuracy, "ci95": list(accuracy_interval(outcomes.accuracy, len(outcomes)))}


def _by_attack(runs: Sequence[Record]) -> dict[str, Outcomes]:
    """Attacks at their own settings only, since a variant may have been weakened on purpose."""
    return {run["attack"]: robust_outcomes(run) for run in runs if not run["attack_changes"] and not run["source"]}


def worst_case_run(runs: Sequence[Record]) -> Record:
    """The per-sample worst case of runs that share a model, images and a threat."""
    outcomes = worst_case(map(robust_outcomes, runs))
    warnings = {warning["code"]: warning for run in runs for warning in run["warnings"]}
    for code in _OF_ONE_ATTACK:
        if not all(any(warning["code"] == code for warning in run["warnings"]) for run in runs):
            warnings.pop(code, None)
    warnings |= {sign.code: asdict(sign) for sign in findings_between(_by_attack(runs))}
    return {
        **runs[0],
        **accuracy_fields(outcomes),
        **{cost: sum(run[cost] for run in runs) for cost in ("forward_passes", "backward_passes", "seconds")},
        "attack": WORST_CASE,
        "attack_changes": {},
        "source": None,
        "cached": all(run.get("cached") for run in runs),
        "warnings": list(warnings.values()),
        "notes": [],
        "outcomes": {"clean": runs[0]["outcomes"]["clean"], "robust": outcomes.to_json()},
    }


def public_fields(record: Record) -> Record:
    return {name: value for name, value in record.items() if name not in _INTERNAL}


def _labelled(name: str, changes: Record) -> str:
    listed = ", ".join(f"{setting}={value}" for setting, value in changes.items())
    return f"{name} ({listed})" if changes else name


def defense_label(record: Record) -> str:
    """The name, with any settings that differ from the profile, so that a variant never passes for the method."""
    return _labelled(record["defense"], record["defense_changes"])


def attack_label(record: Record) -> str:
    label = _labelled(record["attack"], record["attack_changes"])
    return f"{label} from {record['source']}" if record.get("source") else label
