"""Stored runs as the records that `--json` prints."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from rvbench.core.errors import Finding
from rvbench.core.privacy import without_paths
from rvbench.core.radius import format_eps
from rvbench.records.masking_checks import findings_between
from rvbench.records.outcomes import Outcomes, worst_case
from rvbench.records.schema import Effort, Json, Remark, StoredRun
from rvbench.records.statistics import accuracy_interval

WORST_CASE = "worst_case"

_INTERNAL = ("outcomes", "provenance", "runs", "asked_as", "member_clean_outcomes")
_COUNTS = ("median_queries", "query_curve", "queries_used")  # of one attack alone
_OF_ONE_ATTACK = ("detector_ignored", "single_draws")  # weaknesses that another attack in the worst case makes up for


def remark(finding: Finding) -> Remark:
    return {"code": finding.code, "message": finding.message}


def total_effort(parts: Sequence[Effort], warnings: Sequence[Finding] = ()) -> Effort:
    """The sum of the parts' costs, with one warning for each code and each note once."""
    warned = [*map(remark, warnings), *(warning for part in parts for warning in part["warnings"])]
    return {
        "forward_passes": sum(part["forward_passes"] for part in parts),
        "backward_passes": sum(part["backward_passes"] for part in parts),
        "seconds": sum(part["seconds"] for part in parts),
        "warnings": list({warning["code"]: warning for warning in warned}.values()),
        "notes": list({note["message"]: note for part in parts for note in part["notes"]}.values()),
    }


def robust_outcomes(run: Mapping[str, Any]) -> Outcomes:
    return Outcomes.from_json(run["outcomes"]["robust"])


def accuracy_fields(outcomes: Outcomes) -> Json:
    return {"robust_accuracy": outcomes.accuracy, "ci95": list(accuracy_interval(outcomes.accuracy, len(outcomes)))}


def by_attack(runs: Iterable[StoredRun]) -> dict[str, list[StoredRun]]:
    """Under the attack's label. It has several runs if it was repeated in another version or with another seed."""
    groups = defaultdict(list)
    for run in runs:
        groups[attack_label(run)].append(run)
    return dict(groups)


def outcomes_by_attack(runs: Iterable[StoredRun]) -> dict[str, Outcomes]:
    return {label: worst_case(map(robust_outcomes, alike)) for label, alike in by_attack(runs).items()}


def attack_version(run: StoredRun) -> Any:
    return run.get("provenance", {}).get("attack_version", 1)


def latest_versions(runs: Iterable[StoredRun]) -> list[StoredRun]:
    """Of each attack, the runs of its latest version among these."""
    groups = by_attack(runs).values()
    return [run for alike in groups for run in alike if attack_version(run) == max(map(attack_version, alike))]


def worst_case_run(runs: Sequence[StoredRun]) -> StoredRun:
    """The per-sample worst case of runs that share a model, images and a threat.

    The points that an earlier version of an attack found still count, but its doubts about its own search do not.
    """
    outcomes, latest = worst_case(map(robust_outcomes, runs)), latest_versions(runs)
    warnings = {warning["code"]: warning for run in latest for warning in run["warnings"]}
    for code in _OF_ONE_ATTACK:
        if not all(any(warning["code"] == code for warning in run["warnings"]) for run in latest):
            warnings.pop(code, None)
    # A variant may have been weakened on purpose. Its label is not the attack's name, so no check looks at it.
    warnings |= {found.code: remark(found) for found in findings_between(outcomes_by_attack(latest))}
    worst = {
        **{name: value for name, value in runs[0].items() if name not in _COUNTS},
        **accuracy_fields(outcomes),
        **total_effort(runs),
        "attack": WORST_CASE,
        "attack_changes": {},
        "source": None,
        "cached": all(run.get("cached") for run in runs),
        "warnings": list(warnings.values()),
        "notes": [],
        "outcomes": {"clean": runs[0]["outcomes"]["clean"], "robust": outcomes.to_json()},
    }
    return cast(StoredRun, worst)


def public_fields(record: Mapping[str, Any]) -> Any:
    """A stored record as it is printed. A targeted one has no robust accuracy, so that none is taken from it."""
    fields = {name: without_paths(value) for name, value in record.items() if name not in _INTERNAL}
    if "target" in fields and "robust_accuracy" in fields:
        low, high = fields.pop("ci95")
        fields |= {"success_rate": round(1 - fields.pop("robust_accuracy"), 12), "success_ci95": [1 - high, 1 - low]}
    return fields


def _typed(value: Any) -> Any:
    is_in_levels = isinstance(value, float) and format_eps(value).endswith("/255") and value < 0.25  # not so 1/3
    return format_eps(value) if is_in_levels else without_paths(value)


def changes_label(changes: Json) -> str:
    return ", ".join(f"{setting}={_typed(value)}" for setting, value in changes.items())


def labelled(name: str, changes: Json) -> str:
    """The name, with any settings that differ from the profile, so that a variant never passes for the method."""
    return f"{name} ({changes_label(changes)})" if changes else name


def defense_label(record: Mapping[str, Any]) -> str:
    label = record.get("name") or labelled(record["defense"], record["defense_changes"])
    return f"{label}, smoothed with sigma {record['sigma']:g}" if "sigma" in record else label


def attack_label(record: Mapping[str, Any]) -> str:
    label = labelled(record["attack"], record["attack_changes"])
    return f"{label} from {source}" if (source := record.get("source")) else label


def gpus_of(records: Iterable[Mapping[str, Any]]) -> list[str]:
    """The names of those on which the records were measured."""
    machines = (each for record in records for each in record.get("provenance", {}).get("hardware", "").split("; "))
    return sorted({machine.split(" ", 2)[-1] for machine in machines if machine.startswith("cuda ")})
