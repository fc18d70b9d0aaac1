"""Errors and warnings that are meant for the user."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake that the user can mend. The message names the cause and the cure."""


@dataclass(frozen=True)
class Finding:
    """A remark stored with a result: a reason to doubt it, or a note on how it was reached."""

    code: str
    message: str


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UserError:
    choices = sorted(set(known))
    near = get_close_matches(name.lower(), choices, n=3, cutoff=0.5)
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    return UserError(f"Unknown {kind} {name!r}.{hint} Known: {', '.join(choices) or 'none'}.")
