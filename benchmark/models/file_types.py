"""What a model file's first bytes give away, before any reader is tried on it."""

import re
import zipfile
from pathlib import Path

from rvbench.core.errors import UserError
from rvbench.data.limits import check_archive_size


def checked_start(path: Path) -> bytes:
    """The file's first bytes, unless they show that it is not what the user meant to download."""
    try:
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if not start:
        raise UserError(f"{path} is empty. Copy or download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the file that it points to. Run `git lfs pull`.")
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|\?xml)", start, re.IGNORECASE):
        raise UserError(f"{path} is an HTML page, probably a server's error or login page. Download the file again.")
    size = _unpacked_size(path) if start.startswith(b"PK\3\4") else path.stat().st_size
    check_archive_size(size, path, "Save the model's weights alone, or load them in your own function.")
    return start


def truncated(path: Path, reason: object) -> UserError:
    return UserError(f"{path} is truncated or damaged ({reason}). Copy or download it again.")


def _unpacked_size(path: Path) -> int:
    try:
        with zipfile.ZipFile(path) as archive:
            return sum(member.file_size for member in archive.infolist())
    except zipfile.BadZipFile:
        raise truncated(path, "the end of its zip archive is missing") from None
