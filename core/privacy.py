"""Results get published, so they must not tell where a user's files are, or what the user is called."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_CHARACTER = r"""[^\s/\\'",;<>|]"""
_FOLDER = rf"(?:{_CHARACTER}+|[\w-]+(?: [\w()-]+)? [^\W\d][\w()-]*)"  # such as My Drive, but not the "at 8" of 8/255
_START = rf"(?:(?:file://)?/(?={_FOLDER}/)|(?:~[\w.-]*|\.\.)[/\\]|[A-Za-z]:[/\\]+)"
_PATH = re.compile(rf"(?<![\w./\\)\]<]){_START}(?P<rest>(?:{_FOLDER}[/\\]+)*{_CHARACTER}*)(?<![.:)\]`])")
_RELATIVE_PATH = re.compile(r"""(?<![^\s'"`(\[=,:])(?P<rest>(?:[\w.@+-]+[/\\])+[\w.@+-]+)(?<!\.)""")


def without_paths(value: Any) -> Any:
    """Text, or JSON with text in it, in which a path is cut to .../NAME if it may leave the folder or names a user."""
    if isinstance(value, str | os.PathLike):
        text = str(os.fspath(value))
        has_paths = "/" in text or "\\" in text
        return _RELATIVE_PATH.sub(_unless_public, _PATH.sub(_last_part, text)) if has_paths else text
    if isinstance(value, dict):
        return {key: without_paths(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_paths, value))
    return value


def is_cut(value: Any) -> bool:
    return isinstance(value, str) and "..." in value


def public_parts(parts: Sequence[str]) -> Sequence[str]:
    """Those parts of a path that follow the last one which is anybody's home, or which has this user's name in it."""
    names = filter(None, (Path(os.environ.get(each, "")).name for each in ("HOME", "USER", "LOGNAME", "USERNAME")))
    patterns = [rf"(?i)(?<![^\W_]){re.escape(name)}(?![^\W_])" for name in names]
    for place in reversed(range(len(parts))):
        is_home = place and parts[place - 1].lower() in ("home", "users")
        if is_home or any(re.search(pattern, parts[place]) for pattern in patterns):
            return parts[place + 1 :]
    return parts


def _unless_public(match: re.Match[str]) -> str:
    parts = re.split(r"[/\\]", match[0])
    return match[0] if public_parts(parts) == parts else _last_part(match)


def _last_part(match: re.Match[str]) -> str:
    return "/".join(["...", *public_parts(re.findall(r"[^/\\]+", match["rest"]))[-1:]])
