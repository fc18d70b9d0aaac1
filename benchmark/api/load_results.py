from pathlib import Path
from typing import TYPE_CHECKING

from rvbench.core.errors import UserError, unknown_name
from rvbench.options import Location
from rvbench.records.frames import to_frame
from rvbench.records.ranking import short_digests
from rvbench.records.store import RESULT_KINDS, Store

if TYPE_CHECKING:
    from pandas import DataFrame


def load_results(folder: Location, kind: str = "runs") -> "DataFrame":
    """The records of one kind in a result store, as `to_frame` lays them out.

    The columns `model` and `images` are added where a record has one model, because two models or two sets of images
    may share a name.
    """
    if kind not in RESULT_KINDS:
        raise unknown_name("kind", kind, RESULT_KINDS)
    records = list(Store(Path(folder).expanduser()).all(kind))
    if not records:
        raise UserError(f"There are no {kind} in {folder}. Give the folder in which results were stored.")
    of_one_model = kind not in ("transfers", "detections")
    return to_frame(record | short_digests(record) if of_one_model else record for record in records)
