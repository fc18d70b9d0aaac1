"""--config FILE.toml: flags from a file."""

import tomllib
from pathlib import Path
from typing import Any

import click

from rvbench.core.errors import UserError, unknown_name


def read_config(ctx: click.Context, _: click.Parameter, file: str | None) -> None:
    if file is None:
        return
    try:
        table = tomllib.loads(Path(file).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f'{file} is not valid TOML: {error}. Text and radii such as "8/255" need quotes.') from None
    flags = {option.opts[0].lstrip("-"): option for option in ctx.command.params if option.expose_value}
    ctx.default_map = {}
    for key, value in table.items():
        option = flags.get(key.replace("_", "-"))
        if option is None:
            raise unknown_name(f"key in {file}:", key, flags)
        if option.name in ctx.default_map:
            raise UserError(f"{file} sets {option.opts[0]} twice. Remove one.")
        _check_kind(f"{key} in {file}", value, option)
        ctx.default_map[str(option.name)] = _as_typed(value, option.multiple)


def _check_kind(what: str, value: Any, option: click.Parameter) -> None:
    takes_pairs = "KEY=VALUE" in (option.metavar or "")
    if value in ([], ""):
        raise UserError(f"{what} is empty. Give it a value, or remove it to get the default.")
    if isinstance(value, bool) != getattr(option, "is_flag", False):
        raise UserError(f"{what} takes {'a value, not' if isinstance(value, bool) else 'an unquoted'} true or false.")
    if isinstance(value, dict) and not takes_pairs:
        raise UserError(f"{what} is a table, but takes what follows {option.opts[0]} on the command line.")
    if isinstance(value, list) and len(value) > 1 and not (option.multiple or option.name in ("mean", "std")):
        raise UserError(f"{what} takes one value, not a list. Run the command once for each.")


def _as_typed(value: Any, repeats: bool) -> Any:
    """The value as it would be typed after its flag, so that both go through the same checks."""
    if isinstance(value, bool):
        return value
    items = _pairs(value) if isinstance(value, dict) else list(map(str, value if isinstance(value, list) else [value]))
    return items if repeats else ",".join(items)


def _pairs(table: dict[str, Any], prefix: str = "") -> list[str]:
    return [
        pair
        for key, value in table.items()
        for pair in (_pairs(value, f"{prefix}{key}.") if isinstance(value, dict) else [f"{prefix}{key}={value}"])
    ]
