"""The click parameter of each option in the table."""

from collections.abc import Mapping
from typing import Any, get_origin

import click

from rvbench.cli.config import read_config
from rvbench.core.errors import UserError
from rvbench.options import FLAGS, REQUIRED, TYPES, Use

_TYPES = {int: int, int | None: int, float | None: float}


def parameter(name: str, use: Use) -> click.Parameter:
    """Its value is None where the flag is not given, unless the shell has a default of its own."""
    default = use.default if use.in_shell is None else use.in_shell
    if use.is_argument:
        return click.Argument([name], metavar=use.value, required=default is REQUIRED)
    more: dict[str, Any] = {"metavar": use.value, "type": _TYPES.get(TYPES[name])} if use.value else {"is_flag": True}
    if get_origin(TYPES[name]) is Mapping:
        more["callback"] = _key_values
    if name == "config":
        more |= {"callback": read_config, "is_eager": True, "expose_value": False}
    return click.Option(
        [FLAGS[name], name],
        help=f"{use.help} {stated_default(use)}".strip(),
        multiple=use.repeats,
        envvar=use.variable,
        default=use.in_shell,
        **more,
    )


def stated_default(use: Use) -> str:
    default = use.default if use.in_shell is None else use.in_shell
    sources = [f"${use.variable}"] * bool(use.variable) + [str(default)] * (type(default) in (str, int))
    return f"[default: {', or else '.join(sources)}]" if sources else ""


def _key_values(ctx: click.Context, flag: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    pairs = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise UserError(f"{flag.opts[0]} takes KEY=VALUE, not {text!r}.")
        pairs[key.strip()] = value.strip()
    return pairs
