"""The files that a model reads as it runs, which neither its code nor its weights show."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

_opened: ContextVar[list[tuple[Any, int]]] = ContextVar("opened")  # paths, with the flags that they were opened with


@contextmanager
def digests_of_files_read() -> Iterator[list[str]]:
    """Filled after the block. A file that the block also wrote, such as a log, is no input and is left out."""
    _listen()
    digests: list[str] = []
    token = _opened.set(opened := list[tuple[Any, int]]())
    try:
        yield digests
    finally:
        _opened.reset(token)
    paths = [(Path(os.fsdecode(path)), flags) for path, flags in opened]
    written = {path for path, flags in paths if flags & (os.O_WRONLY | os.O_RDWR)}
    for path in dict.fromkeys(path for path, _ in paths if path not in written):
        # Python reads a module only at its first import. The system's files of changing figures have no size.
        with suppress(OSError):
            if path.suffix not in (".py", ".pyc") and path.is_file() and path.stat().st_size:
                with path.open("rb") as file:
                    digests.append(hashlib.file_digest(file, "sha256").hexdigest())


@cache
def _listen() -> None:
    """Python cannot remove such a hook, so there is only one."""

    def note(event: str, arguments: tuple) -> None:
        if event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):  # and not a descriptor
            _opened.get([]).append((arguments[0], arguments[2]))

    sys.addaudithook(note)
