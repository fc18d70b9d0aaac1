"""The lines below a table."""

import re
from collections.abc import Sequence
from typing import Any

from rvbench.records.ranking import warnings_beside
from rvbench.records.summaries import defense_label
from rvbench.records.training import described
from rvbench.reports.labels import detector_label, threat_label
from rvbench.reports.latex import latex_text
from rvbench.reports.tables import markdown_text


def remark_lines(records: Sequence[Any]) -> list[str]:
    """How each model was trained, and then each distinct note and warning once."""
    lines = [
        f"Model ({defense_label(record)}): {'; '.join(described(record['training']).values())}."
        for record in records
        if "training" in record
    ]
    lines += [
        f"Best checkpoint at {threat_label(record)}: {defense_label(record)}. It was chosen on these images, so "
        "measure it on others for the figure that you report."
        for record in records
        if record.get("best")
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


def latex_warnings(records: Sequence[Any]) -> str:
    """They are typeset, since nobody sees a comment in the paper. Each names the rows that it is about."""
    subjects: dict[tuple[str, str], dict[str, None]] = {}
    for record in records:
        where = f" on {record['dataset']} at {threat_label(record)}" if "rank" in record else ""
        for warning in warnings_beside(record):
            subjects.setdefault((warning["code"], warning["message"]), {})[_subject(record) + where] = None
    lines = (f"Warning ({'; '.join(names)}, {code}): {message}" for (code, message), names in subjects.items())
    return "".join("\n" + rf"\par\smallskip{{\footnotesize\raggedright {latex_text(line)}\par}}" for line in lines)


def _subject(record: Any) -> str:
    if "first" in record:
        return f"{record['first']} and {record['second']}"
    return detector_label(record) if "detector" in record else defense_label(record)
