"""The lines below a table."""

import re
from collections.abc import Sequence
from typing import Any

from rvbench.records.summaries import defense_label
from rvbench.records.training import described
from rvbench.reports.detection import detector_label
from rvbench.reports.tables import markdown_text


def remark_lines(records: Sequence[Any]) -> list[str]:
    """How each model was trained, and then each distinct note and warning once."""
    lines = [
        f"Model ({defense_label(record)}): {'; '.join(described(record['training']).values())}."
        for record in records
        if "training" in record
    ]
    lines += [
        f"{kind} ({_subject(record)}, {remark['code']}): {remark['message']}"
        for kind, field in (("Note", "notes"), ("Warning", "warnings"))
        for record in records
        if "rank" not in record  # a leaderboard has the codes in its table
        for remark in record.get(field, ())
    ]
    return list(dict.fromkeys(lines))


def remarks(records: Sequence[Any]) -> str:
    """As a Markdown list, in which a plain word or call between backticks stays code."""
    lines = [re.sub(r"\\`([\w() .=-]+)\\`", r"`\1`", markdown_text(line)) for line in remark_lines(records)]
    return "\n" + "".join(f"- {line}\n" for line in lines) if lines else ""


def _subject(record: Any) -> str:
    if "first" in record:
        return f"{record['first']} and {record['second']}"
    return detector_label(record) if "detector" in record else defense_label(record)
