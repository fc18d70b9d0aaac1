"""The words for a record's threat, images and detector, which tables and plots share."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rvbench.core.radius import format_eps
from rvbench.records.summaries import attack_label, defense_label, labelled

Record = Mapping[str, Any]


def threat_label(record: Record) -> str:
    """With the goal, if it is not the ordinary one."""
    balls = " or ".join(f"{each['norm']} {format_eps(each['eps'])}" for each in record.get("threats", [record]))
    target = f", target {record['target']}" if "target" in record else ""
    budget = f", {record['queries']:,} queries" if "queries" in record else ""
    return balls + target + budget + (", 8-bit" if record.get("eight_bit") else "")


def scale(record: Record) -> str:
    profile = "" if record.get("own_model") else f", profile {record['profile']}"
    return f"{record['dataset']}{profile}, n = {record['n']}, seed {record['seed']}"


def model_heading(records: Iterable[Record]) -> str:
    return "model" if any(record.get("own_model") for record in records) else "defense"


def scales(records: Sequence[Record]) -> str:
    return "; ".join(dict.fromkeys(map(scale, records)))


def detector_label(record: Record) -> str:
    return record.get("detector_name") or labelled(record["detector"], record["detector_changes"])


def attacker_label(record: Record) -> str:
    return "knows the detector" if record["aware"] else attack_label(record)


def profiles_label(comparison: Record) -> str:
    return " and ".join(dict.fromkeys(filter(None, comparison["profiles"])))


def distinct_labels(rows: Sequence[Record]) -> dict[str, str]:
    """The name of each model, under its digest. Namesakes have the digest in their name, as `compare` takes it."""
    labels = {row["model"]: defense_label(row) for row in rows}
    counts = Counter(labels.values())
    return {model: f"{label}@{model}" if counts[label] > 1 else label for model, label in labels.items()}
