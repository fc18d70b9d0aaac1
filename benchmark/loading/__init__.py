"""A user's own model, from what they type after --model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rvbench.evaluation.subject import Subject


def load_subject(
    spec: str,
    *,
    weights: Path | None = None,
    arguments: Mapping[str, Any] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Subject:
    import runpy

    file, _, function = spec.rpartition(":")
    return Subject(spec, runpy.run_path(file)[function](**(arguments or {})))
