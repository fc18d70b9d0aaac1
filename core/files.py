"""Where files go, and how they are written so that a crash never leaves half of one."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlparse

from rvbench.core.errors import UserError


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "rvbench"
    return Path(os.environ.get("RVBENCH_CACHE") or default).expanduser()


def in_clone(name: str) -> Path | None:
    """A folder of the clone that rvbench was installed from. Records and larger weights are not in the package."""
    # The installer notes the folder (PEP 610). The metadata that a build leaves in the clone has no RECORD.
    installed = next((each for each in distributions(name="rvbench") if each.read_text("RECORD")), None)
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    if "dir_info" not in origin:
        return None
    from urllib.request import url2pathname  # slow to import

    folder = Path(url2pathname(urlparse(origin["url"]).path), name)
    return folder if folder.is_dir() else None


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that appears at `path` whole, or not at all."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose another folder, "
            "then run the same command again; finished work is kept."
        ) from error
    finally:
        with suppress(OSError):
            temporary.unlink()
