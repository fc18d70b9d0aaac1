from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rvbench.api.keywords import Location, public
from rvbench.core.errors import UserError, unknown_name
from rvbench.records.frames import to_frame
from rvbench.records.ranking import short_digests
from rvbench.records.store import Store

if TYPE_CHECKING:
    from pandas import DataFrame

KINDS = ("runs", "transfers", "detections")


@public
def load_results(folder: Location, kind: Literal["runs", "transfers", "detections"] = "runs") -> "DataFrame":
    """The records of one kind in a result store, as `to_frame` lays them out.

    The columns `model` and `images` are added to runs, because two models or two sets of images may share a name.
    """
    if kind not in KINDS:
        raise unknown_name("kind", kind, KINDS)
    records = list(Store(Path(folder).expanduser()).all(kind))
    if not records:
        raise UserError(f"There are no {kind} in {folder}. Give the folder in which results were stored.")
    return to_frame(record | short_digests(record) if kind == "runs" else record for record in records)
