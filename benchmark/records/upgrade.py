"""Records of earlier releases, brought to today's shape as they are read.

`provenance` and `outcomes` stay as they are, because the papers' entries name a record by their digest.
"""

from collections.abc import Mapping
from typing import Any

from rvbench.core.keys import digest
from rvbench.records.schema import Json
from rvbench.records.training import training_of

_VALIDATION_IMAGES = 1000  # of every history that was stored without its own count
_ADAPT_EPOCHS = 10  # the masked ensemble's default, which its stored settings leave out


def upgraded(kind: str, record: Json) -> Json:
    if kind in ("runs", "transfers") and "training" not in record:
        settings = record.get("provenance", {}).get("defense_settings")
        if settings and record["defense"].startswith("mae_ens"):
            settings = settings | {"adapt_epochs": settings.get("adapt_epochs", _ADAPT_EPOCHS)}
        record |= {"training": training_of(record["defense"], settings, parameters=None)} if settings else {}
    if kind == "runs" and record.get("provenance", {}).get("defense_settings", {}) is None:
        record["own_model"] = True
    if kind == "transfers" and "n_all_right" not in record:
        record |= dict.fromkeys(("n_all_right", "success_matrix", "success_rate", "success_ci95"))
    if kind == "papers" and record["job"]["kind"] == "history":
        record["observed"].setdefault("n", _VALIDATION_IMAGES)
    return record


def model_of(run: Mapping[str, Any]) -> str:
    """The same for all runs of one model. `mae_ens` has two keys, since `frozen_encoders=true` once was in its key."""
    origin = run["provenance"]
    if run["defense"] != "mae_ens" or not origin["defense_settings"]:
        return str(origin["model_key"])
    return digest(origin["weights_sha256"], {"frozen_encoders": True} | origin["defense_settings"])
