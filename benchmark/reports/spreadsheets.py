"""Rows as CSV."""

import csv
import io
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rvbench.records.frames import flat_fields
from rvbench.records.ranking import warnings_beside
from rvbench.reports.tables import one_line


def csv_of(rows: Sequence[Mapping[str, Any]]) -> str:
    header, text = list(dict.fromkeys(name for row in rows for name in row)), io.StringIO()
    lines: list[Sequence[Any]] = [header, *([row.get(name) for name in header] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(_cell, line) for line in lines)
    return text.getvalue().removesuffix("\n")


def csv_row(record: Mapping[str, Any]) -> dict[str, Any]:
    """The columns of `to_frame`, and the text of the warnings."""
    warnings = warnings_beside(record)
    messages = one_line(" ".join(dict.fromkeys(warning["message"] for warning in warnings)))
    return flat_fields({**record, "warnings": warnings}) | {"warning_messages": messages}


def _cell(value: Any) -> Any:
    """A leading apostrophe stops a spreadsheet from running the cell as a formula."""
    if isinstance(value, str):
        is_formula = value.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[+-]?[\d.]*", value)
        return f"'{value}" if is_formula else value
    if isinstance(value, list | dict):
        return json.dumps(value)
    return None if isinstance(value, float) and math.isnan(value) else value
