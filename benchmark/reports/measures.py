"""What `certify`, `distances` and `corruptions` print."""

from collections.abc import Sequence

from rvbench.core.radius import format_eps
from rvbench.records.schema import CertificateRecord, CorruptionRecord, DistanceRecord
from rvbench.records.summaries import defense_label
from rvbench.reports.runs import BETWEEN, scale, seconds_label, threat_label
from rvbench.reports.tables import Table, percent


def certificate_table(records: Sequence[CertificateRecord]) -> Table:
    rows = [
        [
            *(defense_label(record), threat_label(record), record["dataset"], str(record["n"])),
            percent(record["clean_accuracy"], record["clean_ci95"]),
            percent(record["certified_accuracy"], record["certified_ci95"]),
            "not run" if record["robust_accuracy"] is None else percent(record["robust_accuracy"], record["ci95"]),
            seconds_label(record),
        ]
        for record in records
    ]
    header = ["defense", "threat", "dataset", "n", "clean %", "certified %", "robust %", "seconds"]
    return Table(f"Accuracy with 95% intervals.{BETWEEN}", header, rows, records)


def distance_table(records: Sequence[DistanceRecord]) -> Table:
    rows, numbers = [], []
    for record in records:
        median, low, high = ("inf" if d is None else f"{d:.4g}" for d in (record["median"], *record["median_ci95"]))
        rows.append(
            [
                *(defense_label(record), record["norm"], record["dataset"], str(record["n"])),
                percent(record["clean_accuracy"], record["clean_ci95"]),
                f"{median} [{low}, {high}]",
                str(record["distance"].count(None)),
                *(percent(point["robust_accuracy"], point["ci95"]) for point in record["curve"]),
                seconds_label(record),
            ]
        )
        curve = {f"robust_accuracy.{format_eps(point['eps'])}": point["robust_accuracy"] for point in record["curve"]}
        numbers.append({**record, **curve})
    radii = [f"robust % at {format_eps(point['eps'])}" for point in records[0]["curve"]]
    header = ["defense", "norm", "dataset", "n", "clean %", "median distance", "not found", *radii, "seconds"]
    caption = f"Distances to the nearest error found in {records[0]['steps']} steps, with 95% intervals."
    return Table(caption, header, rows, numbers)


def paper_distance_table(records: Sequence[DistanceRecord]) -> Table:
    table, first = distance_table(records), records[0]
    kept = [index for index, name in enumerate(table.header) if name not in ("norm", "dataset", "n")]
    header, *rows = ([row[index] for index in kept] for row in [table.header, *table.rows])
    return Table(f"{table.caption} The norm is {first['norm']} ({scale(first)}).", header, rows)


def corruption_table(records: Sequence[CorruptionRecord]) -> Table:
    """Each row ends with the record that has no severity, which is the mean of those before it."""
    rows, numbers, severities = [], [], {}
    for record in records:
        if record["severity"]:
            severities[record["severity"]] = record["accuracy"]
            continue
        figures = [*map(percent, severities.values()), percent(record["accuracy"], record["ci95"])]
        rows.append([defense_label(record), record["corruption"], *figures])
        numbers.append({**record, **{f"accuracy.{level}": value for level, value in severities.items()}})
    caption = f"Accuracy in % by severity ({scale(records[0])}), with 95% intervals."
    return Table(caption, ["defense", "corruption", *map(str, severities), "all severities"], rows, numbers, labels=2)
