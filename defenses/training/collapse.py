"""Notices a training whose model has come to give one answer to every image."""

from collections.abc import Sequence
from typing import Any

from rvbench.defenses.training.stage import Stage

_LEAST_STEPS = 200  # a model may well start like that
_LEAST_SHARE = 0.25  # of a stage; a rising rate or radius can hold a model there for a while


def collapsed_since(stage: Stage, history: Sequence[dict[str, Any]], steps: int) -> int | None:
    """The epoch from which the stage's model has been constant, if that has gone on too long to end well."""
    checked = [entry for entry in history if entry["stage"] == stage.name and "constant" in entry]
    if not checked or not checked[-1]["constant"]:
        return None
    validated = [entry for entry in checked if stage.keep_best and "validation" in entry]
    if validated and not max(reversed(validated), key=lambda entry: entry["validation"])["constant"]:
        return None  # an earlier epoch will be kept
    sound = max((entry["epoch"] for entry in checked if not entry["constant"]), default=0)
    first, last = min(entry["epoch"] for entry in checked if entry["epoch"] > sound), checked[-1]["epoch"]
    is_long = (last - first) * steps >= max(_LEAST_STEPS, _LEAST_SHARE * stage.epochs * steps)
    return first if is_long or (last == stage.epochs and last * steps >= _LEAST_STEPS) else None
