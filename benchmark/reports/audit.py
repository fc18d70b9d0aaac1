"""What `audit` prints."""

from collections.abc import Iterator, Sequence

from rvbench.records.schema import RunRecord
from rvbench.records.summaries import WORST_CASE, defense_label
from rvbench.reports import listings
from rvbench.reports.labels import scale, threat_label
from rvbench.reports.remarks import remarks
from rvbench.reports.tables import markdown_text, percent


def audit_reports(records: Sequence[RunRecord]) -> Iterator[str]:
    """For each model and threat: the attacks, the findings, and plain PGD beside the worst case."""
    runs: list[RunRecord] = []
    for record in records:
        runs.append(record)
        if record["attack"] != WORST_CASE:
            continue
        pgd = next(run for run in runs if run["attack"] == "pgd")
        count = len(record["warnings"])
        verdict = f"{count} finding(s), above." if count else "No findings. That does not prove robustness."
        plain, worst = (percent(run["robust_accuracy"], run["ci95"]) for run in (pgd, record))
        heading = f"{defense_label(record)}, {threat_label(record)} ({scale(record)})"
        ending = f"{heading}: plain PGD {plain}, worst case {worst}"
        yield f"{next(listings.runs(runs)).markdown()}\n{remarks(runs)}\n{verdict}\n{markdown_text(ending)}"
        runs = []
