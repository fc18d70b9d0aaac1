"""Records as a pandas table."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import TYPE_CHECKING, Any

from rvbench.core.errors import UserError
from rvbench.records.summaries import changes_label, public_fields

if TYPE_CHECKING:
    from pandas import DataFrame


def to_frame(records: Iterable[Mapping[str, Any]]) -> "DataFrame":
    """One row for each record, with columns named as in the JSON.

    An interval such as `ci95` becomes `ci95_low` and `ci95_high`. Warnings and notes become their codes, and changed
    settings become text such as "steps=3", so that rows can be grouped by them.
    """
    import pandas

    if is_dataclass(records):
        raise UserError(
            f"to_frame takes a list of records. The figures of a {type(records).__name__} are its attributes."
        )
    return pandas.DataFrame([flat_fields(record) for record in records])


def flat_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    return dict(_columns(public_fields(record)))


def _columns(record: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if name.endswith("ci95") and name != "matrix_ci95":
            ends = [math.inf if end is None else end for end in value or (math.nan, math.nan)]
            yield from zip((f"{name}_low", f"{name}_high"), ends, strict=True)
        elif name == "median":
            yield name, math.inf if value is None else value
        elif name in ("warnings", "notes"):
            yield name, ", ".join(dict.fromkeys(remark["code"] for remark in value))
        elif name.endswith("_changes"):
            yield name, changes_label(value)
        elif name in ("attacks", "training") and isinstance(value, dict):
            yield from ((f"{name}.{part}", each) for part, each in value.items())
        else:
            yield name, math.nan if value is None and f"{name}_ci95" in record else value
