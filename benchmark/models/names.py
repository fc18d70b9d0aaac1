"""Short names for users' models, as they appear in tables."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rvbench.core.privacy import public_parts, without_paths
from rvbench.models.named import NamedModel


def model_name(spec: str, weights: Path | None, arguments: Mapping[str, Any], normalized: bool) -> str:
    """Like net:build(run1/best.pt, width=2, normalised)."""
    place, _, name = spec.rpartition(":")
    if place.endswith(".py"):
        spec = f"{_short(Path(place), 1).removesuffix('.py')}:{name}"
    details = [_short(weights, 2)] if weights else []
    details += [f"{key}={value}" for key, value in sorted(arguments.items())] + ["normalised"] * normalized
    spec, *details = without_paths([spec, *details])
    return f"{spec}({', '.join(details)})" if details else spec


def with_unique_names(models: Sequence[NamedModel]) -> list[NamedModel]:
    """Names that occur twice get their place in the list."""
    counts = Counter(named.name for named in models)
    return [
        replace(named, name=f"{named.name} #{place}") if counts[named.name] > 1 else named
        for place, named in enumerate(models, 1)
    ]


def _short(path: Path, parts: int) -> str:
    """The path from the working folder, if it is in there and not far; otherwise its last parts. Never a home."""
    full = Path(os.path.normpath(path.expanduser().absolute()))
    if full.is_relative_to(Path.cwd()) and len(near := full.relative_to(Path.cwd()).as_posix()) <= 48:
        parts = near.count("/") + 1
    return "/".join([*public_parts(full.parent.parts[1:]), full.name][-parts:])
