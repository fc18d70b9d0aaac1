"""Files at a place that the user chose. One replaces only a file that rvbench wrote and that nobody has changed.

A ledger is a folder with an empty file for each output, named by the digest of the output's name and contents. A mark
inside an output would not do: it survives the user's edits, and a CSV file has no room for one.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

from rvbench.core.errors import UserError
from rvbench.core.files import atomic_write, cache_folder
from rvbench.core.keys import digest

LEDGER = ".rvbench-written"


def destination(path: Path) -> Path:
    """The place that a write would replace. A link in the last part is itself replaced, so it is not followed."""
    return path.expanduser().parent.resolve() / path.name


def require_replaceable(path: Path) -> None:
    """Call it before the work, so that a refusal costs no time."""
    place = destination(path)
    try:
        TemporaryFile(dir=next(folder for folder in place.parents if folder.exists())).close()
        is_foreign = place.is_symlink() or (place.exists() and not _is_in_a_ledger(place))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another folder.") from None
    if is_foreign:
        raise UserError(
            f"{path} would be replaced, but rvbench has no record of writing it as it is now. Choose another place "
            "for the output, or move that file away."
        )


@contextmanager
def write_output(path: Path) -> Iterator[BinaryIO]:
    place = destination(path)
    with atomic_write(place) as file:
        yield file
        file.flush()
        require_replaceable(path)  # a file may have appeared during the work
        entry = _ledgers(place)[0] / _entry(place.name, Path(file.name))
        with suppress(OSError):  # a read-only cache must not cost the output
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.touch()


def keep_ledger_in(folder: Path) -> None:
    """The outputs below the folder are then known on any machine that it is copied to."""
    (folder / LEDGER).mkdir(parents=True, exist_ok=True)


def _ledgers(place: Path) -> list[Path]:
    return [*(folder / LEDGER for folder in place.parents if (folder / LEDGER).is_dir()), cache_folder() / "written"]


def _is_in_a_ledger(place: Path) -> bool:
    entry = place.is_file() and _entry(place.name, place)
    return bool(entry and any((ledger / entry).exists() for ledger in _ledgers(place)))


def _entry(name: str, contents: Path) -> str:
    with contents.open("rb") as file:
        return digest(name, hashlib.file_digest(file, "sha256").hexdigest())[:24]
