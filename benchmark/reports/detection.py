"""What `detect` prints."""

from collections.abc import Mapping, Sequence
from typing import Any

from rvbench.records.schema import DetectionRecord
from rvbench.records.summaries import attack_label, defense_label, labelled
from rvbench.reports.radius_table import Entry, radius_table
from rvbench.reports.runs import scale, threat_label
from rvbench.reports.tables import Table, percent


def detector_label(record: DetectionRecord) -> str:
    return record.get("detector_name") or labelled(record["detector"], record["detector_changes"])


def attacker_label(record: DetectionRecord) -> str:
    return "knows the detector" if record["aware"] else attack_label(record)


def _figure(record: Mapping[str, Any], name: str) -> str:
    value, interval = record[name], record[f"{name}_ci95"]
    if value is None:
        return "no successful examples" if record["n_attacked"] else "no image is right when clean"
    return f"{value:.3f} [{interval[0]:.3f}, {interval[1]:.3f}]" if name == "auroc" else percent(value, interval)


def detection_table(records: Sequence[DetectionRecord]) -> Table:
    figures = {
        "balanced_accuracy": "balanced accuracy %",
        "auroc": "AUROC",
        "detection_rate": "detected %",
        "false_positive_rate": "false positives %",
        "evasion_rate": "wrong and accepted %",
    }
    rows = [
        [
            *(detector_label(record), threat_label(record), attack_label(record), "yes" if record["aware"] else "no"),
            f"{record['n_successful']} of {record['n_attacked']}",
            *(_figure(record, name) for name in figures),
        ]
        for record in records
    ]
    caption = (
        f"Detectors in front of {defense_label(records[0])} ({scale(records[0])}), with 95% intervals. Thresholds "
        "are set on held-out images, for 5% false positives unless a detector's name says otherwise. Detection counts "
        "the examples that fooled the classifier; wrong and accepted is a share of all attacked images."
    )
    header = ["detector", "threat", "attack", "knows detector", "fooled", *figures.values()]
    return Table(caption, header, rows, records, labels=3)


def paper_detection_tables(records: Sequence[DetectionRecord]) -> list[Table]:
    tables = []
    for name, words in (("balanced_accuracy", "Balanced accuracy in %"), ("auroc", "AUROC")):
        entries = [
            Entry(detector_label(record), attacker_label(record), record, _figure(record, name), "")
            for record in records
        ]
        caption = f"{words} in front of {defense_label(records[0])} ({scale(records[0])}), with 95% intervals."
        tables.append(radius_table(caption, entries))
    return tables
