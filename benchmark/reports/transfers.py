"""What `transfer` prints."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from rvbench.core.errors import UserError
from rvbench.records.schema import Interval, TransferRecord
from rvbench.records.statistics import accuracy_interval
from rvbench.records.summaries import attack_label, defense_label
from rvbench.reports.radius_table import Entry, radius_table
from rvbench.reports.runs import scale, threat_label
from rvbench.reports.tables import Table, percent


class Matrix(NamedTuple):
    """A record in one of its two measures."""

    words: str
    cells: list[list[float]]
    n: int
    average: float
    ci95: Interval

    @classmethod
    def of(cls, record: TransferRecord, success_rate: bool) -> "Matrix":
        if not success_rate:
            return cls("Accuracy", record["matrix"], record["n"], record["average_transfer_robustness"], record["ci95"])
        cells, rate, interval = record["success_matrix"], record["success_rate"], record["success_ci95"]
        if cells is None or rate is None or interval is None:
            raise UserError(f"No image is right on every member of {defense_label(record)}. Leave out --success-rate.")
        return cls("Attack success rate", cells, record["n_all_right"], rate, interval)


def transfer_tables(records: Sequence[TransferRecord], table_format: str, success_rate: bool) -> list[Table]:
    if table_format == "csv":
        return [_by_cell(records, success_rate)]
    tables = [_matrix_table(record, success_rate) for record in records]
    return [_averages(records, success_rate), *tables] if table_format == "latex" and len(tables) > 1 else tables


def _matrix_table(record: TransferRecord, success_rate: bool) -> Table:
    matrix, average = Matrix.of(record, success_rate), percent(record["average_transfer_robustness"], record["ci95"])
    caption = f"{defense_label(record)}, {attack_label(record)}, {threat_label(record)} ({scale(record)}): "
    caption += f"average transfer robustness {average}. "
    if record["success_rate"] is not None:
        rate, count = percent(record["success_rate"], record["success_ci95"]), record["n_all_right"]
        caption += f"Average success rate on the {count} images that all members get right: {rate}. "
    caption += f"{matrix.words} in % {'on' if success_rate else 'of'} each column's model, with 95% intervals."
    rows = [
        [name, *(percent(cell, accuracy_interval(cell, matrix.n)) for cell in cells)]
        for name, cells in zip(record["members"], matrix.cells, strict=True)
    ]
    clean = [] if success_rate else [["none (clean)", *map(percent, record["member_clean_accuracy"])]]
    return Table(caption, ["attacked", *record["members"]], rows + clean)


def _averages(records: Sequence[TransferRecord], success_rate: bool) -> Table:
    entries = []
    for record in records:
        matrix, clean = Matrix.of(record, success_rate), percent(fmean(record["member_clean_accuracy"]))
        figure = percent(matrix.average, matrix.ci95)
        entries.append(Entry(defense_label(record), attack_label(record), record, figure, clean))
    caption = f"{matrix.words} in % with examples made on another member ({scale(records[0])}), with 95% intervals."
    return radius_table(caption + " Clean is the members' mean accuracy.", entries)


def _by_cell(records: Sequence[TransferRecord], success_rate: bool) -> Table:
    """One row for each pair of members."""
    rows, numbers, name = [], [], "success" if success_rate else "accuracy"
    for record in records:
        matrix, labels = Matrix.of(record, success_rate), (defense_label(record), attack_label(record))
        whole = {key: value for key, value in record.items() if key in ("eps", "n", "n_all_right", "seed", "warnings")}
        for attacked, cells in zip(record["members"], matrix.cells, strict=True):
            for tested, cell, clean in zip(record["members"], cells, record["member_clean_accuracy"], strict=True):
                rows.append([*labels, threat_label(record), attacked, tested])
                figures = {name: cell, f"{name}_ci95": accuracy_interval(cell, matrix.n), "clean_accuracy": clean}
                numbers.append(figures | {"average": matrix.average, "average_ci95": matrix.ci95} | whole)
    return Table("", ["ensemble", "attack", "threat", "attacked", "tested"], rows, numbers)
