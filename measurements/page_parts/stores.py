"""Tables of all the records of one kind in a store below results/."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from rvbench.papers.results import Archive
from rvbench.records.ranking import ranked_rows
from rvbench.records.store import Store
from rvbench.records.summaries import defense_label
from rvbench.reports.columns import listing
from rvbench.reports.labels import threat_label
from rvbench.reports.tables import Cell, Table, in_percent, pivot

RESULTS = Path(__file__).parents[2] / "results"


@cache
def archive() -> Archive:
    return Archive(Store(RESULTS))


def markdown(table: Table) -> str:
    """Without padding or escapes, since these cells are our own."""
    header, *rows = (f"| {' | '.join(map(str, row))} |" for row in [table.header, *table.rows])
    return "\n".join([header, "|---" * len(table.header) + "|", *rows])


def table_of(rows: Sequence[Mapping[str, Cell]]) -> str:
    return markdown(Table.of("", rows))


def runs(store: str) -> str:
    rows = sorted(ranked_rows(Store(RESULTS / store).all("runs")), key=lambda row: (row["profile"], defense_label(row)))
    return markdown(listing("", ["defense", "profile", "clean", "worst case"], rows))


def transfers(store: str) -> str:
    cells = [
        (
            {"Ensemble": f"`{defense_label(record)}`", "n": str(record["n"])},
            f"{record['attack']}, {threat_label(record)}",
            in_percent(record["average_transfer_robustness"], record["ci95"]),
        )
        for record in Store(RESULTS / store).all("transfers")
    ]
    return markdown(pivot("", sorted(cells, key=lambda cell: (cell[0]["Ensemble"], cell[1]))))


def detections(store: str) -> str:
    """Where several versions of an attack were run, the one that evaded most often counts."""
    records = sorted(Store(RESULTS / store).all("detections"), key=lambda record: record["evasion_rate"])
    strongest = {(record["detector"], record["aware"], record["attack"]): record for record in records}
    headings = "detector", "attack", "knows detector", "balanced accuracy %", "AUROC", "wrong and accepted %"
    return markdown(listing("", headings, [strongest[key] for key in sorted(strongest)]))
