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
    "Result": "commands.evaluate",
    "evaluate": "commands.evaluate",
    "run": "commands.run",
    "audit": "commands.audit",
    "transfer": "commands.transfer",
    "detect": "commands.detect",
    "load_detector": "commands.detect",
    "train": "commands.train",
    "load_defense": "commands.train",
    "reproduce": "commands.reproduce",
    "tables": "commands.tables",
    "leaderboard": "commands.leaderboard",
    "compare": "commands.compare",
    "entries": "commands.entries",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rvbench' has no attribute {name!r}")
    return getattr(import_module(f"rvbench.{_HOMES[name]}"), name)
