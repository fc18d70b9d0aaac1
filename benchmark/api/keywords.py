"""From a function of the options to a public one, whose keywords come from the table of options."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from inspect import Parameter
from typing import Any, Protocol, TypeVar, Unpack, cast

from rvbench.api.messages import with_keywords
from rvbench.api.notebooks import Records
from rvbench.core.errors import UserError, unknown_name
from rvbench.options import TYPES, Options, completed, offered
from rvbench.records.schema import PlannedJob

Returned = TypeVar("Returned", covariant=True)


class Public(Protocol[Returned]):
    def __call__(self, *arguments: Any, **keywords: Unpack[Options]) -> Returned: ...


class Planned(Exception):
    """Ends a dry run at the point where the work would be done."""

    def __init__(self, plan: list[PlannedJob]) -> None:
        self.plan = plan


def call(function: Callable[[Options], Any], options: Options) -> Any:
    """What the shell and Python have in common. A dry run returns its plan."""
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):  # reading stored results does not import it
            from rvbench.core.threads import without_spinning

            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(without_spinning())
        if options["dry_run"]:
            from rvbench.data.download import downloads

            stack.enter_context(downloads(allowed=False))
        try:
            return function(options)
        except Planned as planned:
            return planned.plan
        except SystemExit as error:
            if error.code:
                raise
            raise RuntimeError("A model or a method called sys.exit() before the work was done.") from error


def public(*positional: str) -> Callable[[Callable[[Options], Returned]], Public[Returned]]:
    """The function takes every option that the table gives to its name, and the `positional` ones by place too."""

    def decorate(function: Callable[[Options], Returned]) -> Public[Returned]:
        uses = offered(function.__name__, "python")
        kinds: dict[str, Any] = dict.fromkeys(positional, Parameter.POSITIONAL_OR_KEYWORD)
        kinds |= {name: Parameter.KEYWORD_ONLY for name in uses if name not in positional}
        parameters = [
            Parameter(name, kinds[name], default=uses[name].default, annotation=TYPES[name]) for name in kinds
        ]
        signature = inspect.signature(function).replace(parameters=parameters)

        @wraps(function)
        def with_options(*arguments: Any, **keywords: Any) -> Any:
            for name in keywords.keys() - uses.keys():
                raise TypeError(str(unknown_name(f"keyword of {function.__name__}:", name, uses)))
            try:
                returned = call(function, completed(uses, signature.bind(*arguments, **keywords).arguments))
            except UserError as error:
                error.args = (with_keywords(str(error)),)
                raise
            if not isinstance(returned, list):
                return returned
            return Records(map(_reworded, returned), function.__name__, dry_run=bool(keywords.get("dry_run")))

        meanings = "\n".join(f"{name}: {uses[name].help}" for name in kinds)
        with_options.__doc__ = f"{inspect.getdoc(function)}\n\n{meanings}"
        with_options.__signature__ = signature  # type: ignore[attr-defined]
        return cast(Public[Returned], with_options)

    return decorate


def _reworded(record: Any) -> Any:
    if "warnings" not in record:
        return record
    return record | {"warnings": [each | {"message": with_keywords(each["message"])} for each in record["warnings"]]}
