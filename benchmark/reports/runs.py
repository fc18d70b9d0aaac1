"""What `run`, `transfer` and `train` print."""

from collections.abc import Sequence

from rvbench.core.radius import format_eps
from rvbench.records.schema import Attacked, RunRecord, Sample, ThreatFields, TrainingRecord, TransferRecord
from rvbench.records.summaries import attack_label, defense_label
from rvbench.reports.tables import Table, markdown_text, percent


def threat_label(record: ThreatFields) -> str:
    return f"{record['norm']} {format_eps(record['eps'])}"


def scale(record: Sample) -> str:
    return f"{record['dataset']}, profile {record['profile']}, n = {record['n']}, seed {record['seed']}"


def run_table(records: Sequence[RunRecord]) -> Table:
    header = ["defense", "attack", "threat", "dataset", "profile", "n", "clean %", "robust %", "seconds"]
    rows = [
        [
            *(defense_label(run), attack_label(run), threat_label(run), run["dataset"], run["profile"], str(run["n"])),
            percent(run["clean_accuracy"], run["clean_ci95"]),
            percent(run["robust_accuracy"], run["ci95"]),
            f"{run['seconds']:.1f}" + (" (cached)" if run["cached"] else ""),
        ]
        for run in records
    ]
    return Table(f"Accuracy with 95% intervals; seed {records[0]['seed']}.", header, rows, records)


def transfer_table(record: TransferRecord) -> Table:
    average = percent(record["average_transfer_robustness"], record["ci95"])
    caption = (
        f"{defense_label(record)}, {attack_label(record)}, {threat_label(record)} ({scale(record)}): "
        f"average transfer robustness {average}. Accuracy in % of each column's model, with 95% intervals."
    )
    rows = [
        [name, *map(percent, accuracies, intervals)]
        for name, accuracies, intervals in zip(record["members"], record["matrix"], record["matrix_ci95"], strict=True)
    ]
    clean = ["none (clean)", *map(percent, record["member_clean_accuracy"])]
    return Table(caption, ["attacked", *record["members"]], [*rows, clean])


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
    return Table("Test accuracy with 95% intervals.", header, rows)


def remarks(records: Sequence[Attacked]) -> str:
    """Each distinct note and warning once, as a Markdown list."""
    lines = dict.fromkeys(
        f"- {kind} ({markdown_text(defense_label(record))}, {remark['code']}): {markdown_text(remark['message'])}\n"
        for kind in ("Note", "Warning")
        for record in records
        for remark in (record["notes"] if kind == "Note" else record["warnings"])
    )
    return "\n" + "".join(lines) if lines else ""
