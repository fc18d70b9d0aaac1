"""Which tables show a list of records."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from rvbench.reports import classes, detection, leaderboard, measures, runs
from rvbench.reports.dry_run import plan_table
from rvbench.reports.tables import Table
from rvbench.reports.transfers import transfer_tables


def tables_of(records: Sequence[Any], table_format: str = "markdown", *, success_rate: bool = False) -> list[Table]:
    """For the records of one command, which their fields tell apart. A CSV file holds one table."""
    for_paper, is_csv = table_format == "latex", table_format == "csv"
    match records[0] if records else {}:
        case {"job": _}:
            return [plan_table(records)]
        case {"matrix": _}:
            return transfer_tables(records, table_format, success_rate)
        case {"detector": _}:
            return detection.paper_detection_tables(records) if for_paper else [detection.detection_table(records)]
        case {"rank": _} if is_csv:
            return [leaderboard.flat_leaderboard(records)]
        case {"rank": _}:
            return (leaderboard.paper_leaderboard_tables if for_paper else leaderboard.leaderboard_tables)(records)
        case {"first": _} if for_paper:
            alike = groupby(records, lambda record: (record["measure"], record["dataset"], record["n"]))
            return [leaderboard.paper_comparison_table(list(group)) for _, group in alike]
        case {"first": _}:
            groups = groupby(records, lambda record: is_csv or record["measure"])
            return [leaderboard.comparison_table(list(group)) for _, group in groups]
        case {"median": _}:
            return [(measures.paper_distance_table if for_paper else measures.distance_table)(records)]
        case {"corruption": _}:
            return [measures.corruption_table(records)]
        case {"weights": _}:
            return [runs.training_table(records)]
        case {"per_class": _} if for_paper:
            return [runs.paper_run_table(records), classes.paper_class_table(records)]
        case {"per_class": _}:
            return [classes.class_table(records)] if is_csv else [runs.run_table(records), classes.class_table(records)]
        case {"eps": _} if for_paper:
            return [runs.paper_run_table(records)]
        case {"target": _}:
            return [runs.targeted_table(records)]
        case {"attack": _}:
            return [runs.run_table(records)]
        case {"certified_accuracy": _}:
            return [measures.certificate_table(records)]
    return []
