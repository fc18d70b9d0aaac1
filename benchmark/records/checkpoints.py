"""The runs of a training's checkpoints, side by side."""

from collections.abc import Mapping, Sequence
from typing import Any


def with_best(records: Sequence[Any], epochs: Mapping[str, int | None]) -> list[Any]:
    """Each record with its model's `epoch`, and whether that model is the `best` under its threat.

    A model's last record under a threat counts, which is the worst case of its attacks.
    """
    last = {(run["norm"], run["eps"], run["defense"]): run for run in records}
    best: dict[tuple, Any] = {}
    for run in sorted(last.values(), key=lambda run: (-_resistance(run), -run["clean_accuracy"])):
        best.setdefault((run["norm"], run["eps"]), run)
    return [
        run | {"epoch": epochs[run["defense"]], "best": best[run["norm"], run["eps"]]["defense"] == run["defense"]}
        for run in records
    ]


def _resistance(run: Any) -> float:
    return 1 - run["success_rate"] if "target" in run else run["robust_accuracy"]
