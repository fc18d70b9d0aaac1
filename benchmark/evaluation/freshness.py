"""A stored result is used again only under the release of torch that measured it.

Another release may give other gradients at a kink, or other random numbers, and so another figure.
"""

from typing import Any

import torch

from rvbench.core.progress import warn
from rvbench.records.store import Store


def torch_release() -> str:
    """Without the build, such as +cu130, which goes with the processor."""
    return str(torch.__version__).partition("+")[0]


def read_fresh(store: Store, kind: str, key: str, label: str = "") -> Any:
    """The record, unless another torch made it. Given a label, that is said.

    Records that do not name their torch in this way can only be found for built-in methods, whose versions cover it.
    """
    record = store.read(kind, key)
    made_by = record and record.get("provenance", record).get("torch")
    if not made_by or made_by == torch_release():
        return record
    if label:
        warn(f"{label} was measured with torch {made_by}, and this is {torch_release()}: computing it again.")
    return None
