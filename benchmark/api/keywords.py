"""What every public function does for its caller: show its keywords, check them, and name them in messages."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import MISSING, fields
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast, get_args

from rvbench.api.notebooks import Records
from rvbench.core.errors import Finding, UserError, unknown_name
from rvbench.records.schema import Remark

Location = str | os.PathLike[str]
Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

# Messages are written with flags. They keep them where the command line has set this.
in_shell = ContextVar("in_shell", default=False)

_KEYWORDS = {"set": "settings", "model-arg": "model_args", "format": "table_format", "8bit": "eight_bit"}
_VALUE = r"[A-Z]{2,}[\w.:]*(?<![.:])|\d[\d/:.,]*(?<![.,:])|auto|cpu|cuda|linf|l\d"
# A command in backticks and a name in quotes are matched first, so that they stay as they are.
_FLAG = re.compile(rf"`[^`]*`|'[^' ]*'|(?<![\w/-])--(?!nproc)([a-z\d][a-z-]*)(?: (?:([\w.]+)=(\w+)|({_VALUE})\b))?")


def with_keywords(message: str) -> str:
    """The message as a Python caller needs it: "Give --data-dir DIR" becomes "Give data_dir=DIR"."""

    def rewritten(match: re.Match[str]) -> str:
        flag, key, setting, value = match.groups()
        if not flag or in_shell.get():
            return match[0]
        keyword = _KEYWORDS.get(flag, flag.replace("-", "_"))
        if key:
            return f'{keyword}={{"{key}": {setting}}}'
        is_bare = value and re.fullmatch(r"[A-Z]+|[\d./]+", value)
        return f"{keyword}={value}" if is_bare else f'{keyword}="{value}"' if value else f"`{keyword}`"

    return _FLAG.sub(rewritten, message)


def findings_of(remarks: list[Remark]) -> list[Finding]:
    return [Finding(each["code"], with_keywords(each["message"])) for each in remarks]


def public(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """For a function that may end in `**options: Unpack[SomeOptions]`. `help` then lists those options too."""
    signature = inspect.signature(function)
    parameters = dict(signature.parameters)
    if options := parameters.pop("options", None):
        shared = _shared_defaults()
        for name, kind in get_args(options.annotation)[0].__annotations__.items():
            parameters[name] = inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=shared[name], annotation=kind
            )

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Returned:
        for name in keywords.keys() - parameters.keys():
            raise TypeError(str(unknown_name(f"keyword of {function.__name__}:", name, parameters)))
        try:
            with _torch_settings() if "torch" in sys.modules else nullcontext():  # reading results does not import it
                returned = function(*arguments, **keywords)
        except UserError as error:
            error.args = (with_keywords(str(error)),)
            raise
        except SystemExit as error:
            if error.code:
                raise
            raise RuntimeError("A model or a method called sys.exit() before the work was done.") from error
        if not isinstance(returned, list):
            return returned
        for record in returned:
            if "warnings" in record:
                record["warnings"] = [each | {"message": with_keywords(each["message"])} for each in record["warnings"]]
        return cast(Returned, Records(returned))

    call.__signature__ = signature.replace(parameters=list(parameters.values()))  # type: ignore[attr-defined]
    return call


@contextmanager
def _torch_settings() -> Iterator[None]:
    import torch

    from rvbench.core.threads import without_spinning

    with torch.inference_mode(False), without_spinning():
        yield


def _shared_defaults() -> dict[str, Any]:
    from rvbench.catalogue.setup import Setup  # needs torch, which reading stored results does not

    return {field.name: {} if field.default is MISSING else field.default for field in fields(Setup)}
