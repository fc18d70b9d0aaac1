"""Errors raised by a user's code, told in one line."""

import re
import traceback
from pathlib import Path

from rvbench.core.code_digest import is_library


def describe_error(error: BaseException) -> str:
    """Its kind, the start of its message, and the last line of the user's own files that it passed through."""
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error.msg} at {error.filename}, line {error.lineno}"
    first = re.split(r"(?<!:)\n", str(error).strip())[0]  # a line that ends in a colon goes on
    text = " ".join(first.split()).rstrip(".")
    places = [
        f" at {Path(frame.f_code.co_filename).name}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_code.co_filename.startswith("<") and not is_library(str(frame.f_globals.get("__name__")))
    ]
    return f"{type(error).__name__}{f': {text}' if text else ''}{places[-1] if places else ''}"
