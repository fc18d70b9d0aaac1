"""Results as plain JSON files, each named by the key of everything that could change it."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from rvbench.core.errors import UserError
from rvbench.core.files import atomic_write
from rvbench.core.privacy import without_paths
from rvbench.core.progress import warn
from rvbench.records.upgrade import upgraded

STORE_VERSION = 1
GOAL_KINDS = ("targeted", "eight_bit", "queries")
RESULT_KINDS = ("runs", "transfers", "detections", *GOAL_KINDS, "certificates", "smoothing", "distances", "corruptions")
KINDS = ("shards", *RESULT_KINDS, "papers", "audits", "binarizations", "names")


def _checksum(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


class Store:
    """A folder with a sub-folder for each kind of record. With no folder, nothing is kept.

    File names are digests, so no name that a user chose can lead a write elsewhere. A store is meant to
    be shared, so paths in a record are cut to their last part; only its key tells two of them apart.
    """

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def path(self, kind: str, key: str, suffix: str = ".json") -> Path | None:
        return self.folder / kind / f"{key[:24]}{suffix}" if self.folder else None

    def require_writable(self) -> None:
        for folder in (self.folder / kind for kind in KINDS) if self.folder else ():
            try:
                TemporaryFile(dir=next(place for place in (folder, *folder.parents) if place.exists())).close()
            except OSError as error:
                raise UserError(f"Cannot write to {folder}: {error.strerror}. Give another --results.") from None

    def write(self, kind: str, key: str, record: Mapping[str, Any]) -> None:
        if path := self.path(kind, key):
            record = json.loads(json.dumps(without_paths(record)))  # as it is read: numbers as keys sort otherwise
            with atomic_write(path) as file:
                stored = {"version": STORE_VERSION, "crc32": _checksum(record), "record": record}
                file.write(json.dumps(stored, separators=(",", ":")).encode() + b"\n")

    def read(self, kind: str, key: str) -> Any:
        """The record, whose fields records/schema.py gives, or None if it is missing or damaged."""
        path = self.path(kind, key)
        return _read(path, "computing it again") if path and path.exists() else None

    def all(self, kind: str) -> Iterator[Any]:
        folder = self.folder and self.folder / kind
        if folder and folder.is_dir() and not os.access(folder, os.R_OK | os.X_OK):  # glob would find nothing
            raise UserError(f"Cannot read the folder {folder}. Make it readable.")
        for path in sorted(folder.glob("*.json")) if folder else ():
            if record := _read(path, "left out; run its command again"):
                yield record


def _read(path: Path, remedy: str) -> Any:
    try:
        stored = json.loads(path.read_bytes())
        is_newer = stored["version"] > STORE_VERSION
        if not is_newer and stored["crc32"] == _checksum(stored["record"]):
            return upgraded(path.parent.name, stored["record"])
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Make it readable, or remove it.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        is_newer = False
    if is_newer:
        raise UserError(f"{path} was written by a newer rvbench (format {stored['version']}). Upgrade to read it.")
    warn(f"{path} is truncated or damaged: {remedy}.")
    return None
