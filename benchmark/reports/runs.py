"""What `run` and `train` print."""

from collections.abc import Mapping, Sequence
from typing import Any

from rvbench.core.radius import format_eps
from rvbench.records.schema import Attacked, Measured, RunRecord, Sample, TargetedRecord, TrainingRecord
from rvbench.records.summaries import attack_label, defense_label
from rvbench.reports.radius_table import Entry, radius_table
from rvbench.reports.tables import Table, percent

BETWEEN = " On these images, the true robust accuracy lies between the certified figure and that of the attacks."


def threat_label(record: Mapping[str, Any]) -> str:
    """With the goal, if it is not the ordinary one."""
    balls = " or ".join(f"{each['norm']} {format_eps(each['eps'])}" for each in record.get("threats", [record]))
    target = f", target {record['target']}" if "target" in record else ""
    return balls + target + (", 8-bit" if record.get("eight_bit") else "")


def seconds_label(record: Attacked | Measured) -> str:
    return f"{record['seconds']:.1f}" + (" (cached)" if record["cached"] else "")


def certified_label(record: RunRecord) -> str:
    return percent(record["certified_accuracy"], record["certified_ci95"]) if "certified_accuracy" in record else ""


def has_certificates(records: Sequence[RunRecord]) -> bool:
    return any("certified_accuracy" in record for record in records)


def scale(record: Sample) -> str:
    return f"{record['dataset']}, profile {record['profile']}, n = {record['n']}, seed {record['seed']}"


_NAMES = ("defense", "attack", "threat", "dataset", "profile", "n", "clean %")


def _names(run: RunRecord | TargetedRecord) -> list[str]:
    names = defense_label(run), attack_label(run), threat_label(run), run["dataset"], run["profile"], str(run["n"])
    return [*names, percent(run["clean_accuracy"], run["clean_ci95"])]


def run_table(records: Sequence[RunRecord]) -> Table:
    proven = has_certificates(records)
    rows = [
        [
            *_names(run),
            *[certified_label(run)] * proven,
            percent(run["robust_accuracy"], run["ci95"]),
            seconds_label(run),
        ]
        for run in records
    ]
    header = [*_NAMES, *["certified %"] * proven, "robust %", "seconds"]
    return Table(f"Accuracy with 95% intervals; seed {records[0]['seed']}.{BETWEEN * proven}", header, rows, records)


def targeted_table(records: Sequence[TargetedRecord]) -> Table:
    rows = [[*_names(run), percent(run["success_rate"], run["success_ci95"]), seconds_label(run)] for run in records]
    caption = f"The share of images driven to the target class, with 95% intervals; seed {records[0]['seed']}."
    return Table(caption, [*_NAMES, "driven to target %", "seconds"], rows, records)


def paper_run_table(records: Sequence[Any]) -> Table:
    """For runs, targeted runs and certificates."""
    entries: list[Entry] = []
    for record in records:
        method, clean = defense_label(record), percent(record["clean_accuracy"], record["clean_ci95"])
        attack = attack_label(record) if "attack" in record else "stored attacks"
        if "threats" in record:  # a union stands beside the figures that it combines
            attack = next(entry.attack for entry in reversed(entries) if entry.attack != "certified")
        if "target" in record:
            entries.append(
                Entry(method, attack, record, percent(record["success_rate"], record["success_ci95"]), clean)
            )
        elif record["robust_accuracy"] is not None:
            entries.append(Entry(method, attack, record, percent(record["robust_accuracy"], record["ci95"]), clean))
        if "certified_accuracy" in record:
            entries.append(Entry(method, "certified", record, certified_label(record), clean))
    entries.sort(key=lambda entry: entry.attack == "certified")
    first = records[0]
    figure = f"Share driven to the target {first['target']}" if "target" in first else "Accuracy"
    scales = "; ".join(dict.fromkeys(map(scale, records))) + ("; 8-bit examples" if first.get("eight_bit") else "")
    caption = f"{figure} in %, with 95% intervals ({scales}).{BETWEEN * has_certificates(records)}"
    return radius_table(caption, entries)


def training_table(records: Sequence[TrainingRecord]) -> Table:
    rows = [
        [
            *(defense_label(record), record["dataset"], record["profile"], str(record["n"])),
            percent(record["clean_accuracy"], record["clean_ci95"]),
            "already trained" if record["cached"] else f"{record['seconds']:.0f}",
            record["weights"],
        ]
        for record in records
    ]
    header = ["defense", "dataset", "profile", "n", "clean %", "seconds", "weights"]
    return Table("Test accuracy with 95% intervals.", header, rows, records)
