"""The checkpoints of one training, given as a folder or a pattern."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from rvbench.core.errors import UserError

SUFFIXES = (".pt", ".pth", ".safetensors", ".ckpt", ".bin", ".th", ".tar")


def weight_files(given: Path) -> list[Path]:
    """The file itself, or those of a folder or a pattern, with 9 before 10. Each keeps any :KEY that follows."""
    place, _, key = str(given).rpartition(":")
    if given.is_file() or Path(place).is_file():
        return [given]
    place, key = (
        (place, f":{key}") if place and not given.exists() and Path(key).name in (key, "") else (str(given), "")
    )
    if Path(place).is_dir():
        files = [file for file in Path(place).iterdir() if file.suffix.lower() in SUFFIXES and file.name[0] != "."]
    elif glob.escape(place) != place:
        files = list(map(Path, glob.glob(place, recursive=True)))  # noqa: PTH207 (it may be absolute)
    else:
        return [given]
    if not (files := sorted(filter(Path.is_file, files), key=_natural)):
        raise UserError(f"There is no checkpoint in {place}. Give files such as {', '.join(SUFFIXES[:3])}.")
    return [Path(f"{file}{key}") for file in files]


def epochs_of(files: Sequence[Path]) -> list[int | None]:
    """The number after "epoch" in each path, or else the first in which it differs from others of its form.

    A file such as best.pt has none. If two files would share a number, the files are not of one training.
    """
    parts = list(map(_natural, files))
    epochs: list[int | None] = []
    for file, own in zip(files, parts, strict=True):
        alike = [other for other in parts if other[::2] == own[::2]]
        varying = (number for place, number in enumerate(own) if any(other[place] != number for other in alike))
        named = re.search(r"epoch[-_= ]?(\d+)", file.name, re.IGNORECASE)
        epochs.append(int(named[1]) if named else next(map(int, varying), None))
    known = [epoch for epoch in epochs if epoch is not None]
    return epochs if len(set(known)) == len(known) > 1 else [None] * len(files)


def _natural(file: Path) -> list[str | int]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", str(file)))]
