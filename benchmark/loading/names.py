"""Short names for users' models, as they appear in tables."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rvbench.evaluation.subject import Subject


def subject_name(spec: str, weights: Path | None, arguments: Mapping[str, Any], normalized: bool) -> str:
    """Like net:build(run1/best.pt, width=2, normalised)."""
    place, _, name = spec.rpartition(":")
    if place.endswith(".py"):
        spec = f"{_short(Path(place), 1).removesuffix('.py')}:{name}"
    elif spec.lower().endswith(".pt2"):
        spec = _short(Path(spec), 2)
    details = [_short(weights, 2)] if weights else []
    details += [f"{key}={value}" for key, value in sorted(arguments.items())] + ["normalised"] * normalized
    return f"{spec}({', '.join(details)})" if details else spec


def told_apart(subjects: Sequence[Subject]) -> list[Subject]:
    """Names that occur twice get their place in the list."""
    counts = Counter(subject.name for subject in subjects)
    return [
        replace(subject, name=f"{subject.name} #{place}") if counts[subject.name] > 1 else subject
        for place, subject in enumerate(subjects, 1)
    ]


def _short(path: Path, parts: int) -> str:
    """The path from the working folder, if it is in there and not far; otherwise its last parts."""
    full = Path(os.path.normpath(path.expanduser().absolute()))
    if full.is_relative_to(Path.cwd()) and len(near := full.relative_to(Path.cwd()).as_posix()) <= 48:
        return near
    return Path(*full.parts[-parts:]).as_posix()
