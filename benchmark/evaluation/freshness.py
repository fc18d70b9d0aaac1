"""A stored result is used again only under the release of torch that measured it.

Another release may give other gradients at a kink, or other random numbers, and so another figure.
"""

from typing import Any

import torch

from rvbench.core.progress import warn
from rvbench.records.store import Store
from rvbench.records.summaries import gpus_of

# Raise it when points change on a GPU alone. An attack's own `version` would discard the results of CPUs too.
GPU_VERSION = 2


def made_with() -> dict[str, Any]:
    """The fields that `read_fresh` looks at."""
    return {"torch": torch_release(), "gpu_version": GPU_VERSION}


def torch_release() -> str:
    """Without the build, such as +cu130, which goes with the processor."""
    return str(torch.__version__).partition("+")[0]


def read_fresh(store: Store, kind: str, key: str, label: str = "") -> Any:
    """The record, unless another torch or an earlier search on a GPU made it. Given a label, that is said.

    Records that do not name their torch in this way can only be found for built-in methods, whose versions cover it.
    """
    record = store.read(kind, key)
    origin = record.get("provenance", record) if record else {}
    if (made_by := origin.get("torch")) and made_by != torch_release():
        cause = f"with torch {made_by}, and this is {torch_release()}"
    elif gpus_of([{"provenance": origin}]) and origin.get("gpu_version") != GPU_VERSION:
        cause = "by an earlier search on a GPU"
    else:
        return record
    if label:
        warn(f"{label} was measured {cause}: computing it again.")
    return None
