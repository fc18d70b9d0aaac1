"""What `run --per-class` adds."""

from collections.abc import Sequence
from typing import Any

from rvbench.records.schema import RunRecord
from rvbench.records.summaries import attack_label, defense_label
from rvbench.reports.radius_table import Entry, radius_table
from rvbench.reports.runs import scale, threat_label
from rvbench.reports.tables import Table, percent


def _is_worst(part: Any, run: RunRecord) -> bool:
    lowest = min(each["robust_accuracy"] for each in run["per_class"])
    return part["label"] is not None and part["robust_accuracy"] == lowest


def class_table(records: Sequence[RunRecord]) -> Table:
    """Of each model and threat only the last record is shown, which is the worst case of its attacks."""
    rows, numbers = [], []
    for run in {(defense_label(run), threat_label(run)): run for run in records}.values():
        whole = {name: value for name, value in run.items() if name.endswith(("accuracy", "ci95"))}
        parts: list[Any] = [*run["per_class"], {"label": None, "name": "all classes", "n": run["n"], **whole}]
        rows += [
            [
                *(defense_label(run), attack_label(run), threat_label(run), part["name"], str(part["n"])),
                percent(part["clean_accuracy"], part["clean_ci95"]),
                percent(part["robust_accuracy"], part["ci95"]),
                "worst" if _is_worst(part, run) else "",
            ]
            for part in parts
        ]
        numbers += [part | {"warnings": run["warnings"]} for part in parts]
    header = ["defense", "attack", "threat", "class", "n", "clean %", "robust %", "remark"]
    return Table("Accuracy by class, with 95% intervals.", header, rows, numbers, labels=4)


def paper_class_table(records: Sequence[RunRecord]) -> Table:
    entries = []
    for run in {(defense_label(run), threat_label(run)): run for run in records}.values():
        for part in run["per_class"]:
            figure = percent(part["robust_accuracy"], part["ci95"])
            clean = percent(part["clean_accuracy"], part["clean_ci95"])
            entries.append(
                Entry(f"{defense_label(run)}, {part['name']} (n = {part['n']})", attack_label(run), run, figure, clean)
            )
    return radius_table(f"Accuracy in % by class ({scale(records[0])}), with 95% intervals.", entries)
