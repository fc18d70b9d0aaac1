"""How robust is this image classifier really? The names here are the public library; see docs/commands.md."""

from importlib import import_module
from typing import Any

# Imported on first use, because torch takes seconds and `rvbench --help` should not.
_HOMES = {
    "Attack": "attacks",
    "register_attack": "attacks",
    "Defense": "defenses",
    "LossDefense": "defenses",
    "register_defense": "defenses",
    "Detector": "defenses.detectors",
    "register_detector": "defenses.detectors",
    "Ensemble": "core.model",
    "UserError": "core.errors",
    "Result": "api.evaluate",
    "evaluate": "api.evaluate",
    "run": "api.run",
    "audit": "api.audit",
    "transfer": "api.transfer",
    "detect": "api.detect",
    "load_detector": "api.detect",
    "train": "api.train",
    "load_defense": "api.train",
    "reproduce": "api.reproduce",
    "tables": "api.tables",
    "leaderboard": "api.leaderboard",
    "compare": "api.compare",
    "entries": "api.entries",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rvbench' has no attribute {name!r}")
    return getattr(import_module(f"rvbench.{_HOMES[name]}"), name)
