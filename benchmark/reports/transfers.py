"""What `transfer` prints."""

from collections.abc import Iterator, Sequence
from itertools import product
from statistics import fmean
from typing import NamedTuple

from rvbench.core.errors import UserError
from rvbench.records.statistics import accuracy_interval
from rvbench.records.summaries import attack_label, defense_label
from rvbench.reports.by_radius import Entry, radius_table
from rvbench.reports.labels import Record, scale, threat_label
from rvbench.reports.tables import Cell, Table, in_percent, percent


class Matrix(NamedTuple):
    """A record in one of its two measures."""

    words: str
    cells: list[list[float]]
    n: int
    average: float
    ci95: Sequence[float]

    @classmethod
    def of(cls, record: Record, success_rate: bool) -> "Matrix":
        if not success_rate:
            return cls("Accuracy", record["matrix"], record["n"], record["average_transfer_robustness"], record["ci95"])
        if not (count := record["n_all_right"]):
            raise UserError(f"No image is right on every member of {defense_label(record)}. Leave out --success-rate.")
        return cls(
            "Attack success rate", record["success_matrix"], count, record["success_rate"], record["success_ci95"]
        )


def matrices(records: Sequence[Record], success_rate: bool) -> Iterator[Table]:
    for record in records:
        matrix = Matrix.of(record, success_rate)
        caption = f"{defense_label(record)}, {attack_label(record)}, {threat_label(record)} ({scale(record)}): "
        caption += f"average transfer robustness {percent(record['average_transfer_robustness'], record['ci95'])}. "
        if record["success_rate"] is not None:
            rate, count = percent(record["success_rate"], record["success_ci95"]), record["n_all_right"]
            caption += f"Average success rate on the {count} images that all members get right: {rate}. "
        caption += f"{matrix.words} in % {'on' if success_rate else 'of'} each column's model, with 95% intervals."
        rows: list[list[Cell]] = [
            [name, *(in_percent(cell, accuracy_interval(cell, matrix.n)) for cell in cells)]
            for name, cells in zip(record["members"], matrix.cells, strict=True)
        ]
        if not success_rate:
            rows.append(["none (clean)", *map(in_percent, record["member_clean_accuracy"])])
        yield Table(caption, ["attacked", *record["members"]], rows)


def averages_and_matrices(records: Sequence[Record], success_rate: bool) -> Iterator[Table]:
    entries = []
    for record in records:
        matrix, clean = Matrix.of(record, success_rate), in_percent(fmean(record["member_clean_accuracy"]))
        figure = in_percent(matrix.average, matrix.ci95)
        entries.append(Entry(defense_label(record), attack_label(record), record, figure, clean))
    caption = f"{matrix.words} in % with examples made on another member ({scale(records[0])}), with 95% intervals."
    if len(records) > 1:
        yield radius_table(caption + " Clean is the members' mean accuracy.", entries)
    yield from matrices(records, success_rate)


def by_pair(records: Sequence[Record], success_rate: bool) -> Iterator[Record]:
    """A record for each entry of each matrix."""
    name = "success" if success_rate else "accuracy"
    for record in records:
        matrix = Matrix.of(record, success_rate)
        shared = {field: value for field, value in record.items() if "matrix" not in field and "member" not in field}
        for (row, attacked), (column, tested) in product(enumerate(record["members"]), repeat=2):
            cell, clean = matrix.cells[row][column], record["member_clean_accuracy"][column]
            figures = {name: cell, f"{name}_ci95": accuracy_interval(cell, matrix.n), "clean_accuracy": clean}
            yield shared | {"attacked": attacked, "tested": tested} | figures
