"""The lines below a table."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from rvbench.records.ranking import board_of, warnings_beside
from rvbench.records.summaries import defense_label
from rvbench.records.training import described
from rvbench.reports.labels import detector_label, distinct_labels, threat_label
from rvbench.reports.latex import latex_text
from rvbench.reports.tables import markdown_text


def remark_lines(records: Sequence[Any]) -> list[str]:
    """How each model was trained, and then each distinct note and warning once."""
    lines = [
        f"Model ({_model(record)}): {'; '.join(described(record['training']).values())}."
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
    names = _rows(records) if "rank" in records[0] else map(_subject, records)
    for record, name in zip(records, names, strict=True):
        for warning in warnings_beside(record):
            subjects.setdefault((warning["code"], warning["message"]), {})[name] = None
    lines = (f"Warning ({'; '.join(rows)}, {code}): {message}" for (code, message), rows in subjects.items())
    return "".join("\n" + rf"\par\smallskip{{\footnotesize\raggedright {latex_text(line)}\par}}" for line in lines)


def _model(record: Any) -> str:
    """A leaderboard has a defense at several profiles and on several datasets."""
    return defense_label(record) + f", {record['profile']}, {record['dataset']}" * ("rank" in record)


def _rows(leaderboard: Sequence[Any]) -> Iterator[str]:
    """The words by which a reader finds each row among the tables."""
    for (dataset, n, _), alike in groupby(leaderboard, lambda row: board_of(row)[:3]):
        labels = distinct_labels(rows := list(alike))
        yield from (f"{labels[row['model']]} on {n} images of {dataset} at {threat_label(row)}" for row in rows)


def _subject(record: Any) -> str:
    if "first" in record:
        return f"{record['first']} and {record['second']}"
    return detector_label(record) if "detector" in record else defense_label(record)
