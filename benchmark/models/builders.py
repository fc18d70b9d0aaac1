"""A model from the function, class or object that a user names."""

import ast
import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from rvbench.core.errors import UserError, unknown_name
from rvbench.core.seeds import seeded
from rvbench.models.named import as_module, copy_for_checkpoint, tensors_of
from rvbench.models.sources import Source, users_code

_handed_out: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()  # whether it was to get a checkpoint


def argument_value(text: Any) -> Any:
    """What --model-arg means by it: a Python literal, true, false, none, a fraction, or else the text itself."""
    if not isinstance(text, str):
        return text
    words = {"true": True, "false": False, "none": None, "null": None}
    if fraction := re.fullmatch(r"(\d+)/([1-9]\d*)", text):
        return int(fraction[1]) / int(fraction[2])
    try:
        return words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


class Builder:
    def __init__(self, spec: str, source: Source, arguments: Mapping[str, Any]) -> None:
        self.spec, self.source, self.drew = spec, source, False
        place, _, name = spec.rpartition(":")
        try:
            self.target: Any = reduce(getattr, name.split("."), source.module)
        except AttributeError:
            raise unknown_name(f"name in {place}:", name, _builder_names(source)) from None
        if not callable(self.target):
            raise UserError(f"{spec} is a {type(self.target).__name__}. Name a function or class that makes the model.")
        if isinstance(self.target, nn.Module) and arguments:
            raise UserError(f"{spec} is a model already, so it takes no --model-arg.")
        self.arguments = {} if isinstance(self.target, nn.Module) else self._checked(arguments)

    def build(self, for_checkpoint: bool) -> nn.Module:
        """The same model every time, even where its weights are drawn at random."""
        with seeded("build"):
            torch.set_rng_state(self.source.random_state)
            model = self._call()
            self.drew = not torch.equal(torch.get_rng_state(), self.source.random_state)
        # A global model, or a part of one, must not get one checkpoint loaded over another.
        earlier = [_handed_out[module] for module in model.modules() if module in _handed_out and tensors_of(module)]
        if earlier and for_checkpoint:
            with users_code(f"Copying the model of {self.spec}"):
                model = copy_for_checkpoint(model)
        elif any(earlier):
            raise UserError(
                f"{self.spec} uses a global model, whose weights a checkpoint has replaced. Give --weights, or name a "
                "function that makes a new model."
            )
        _handed_out.update(dict.fromkeys(model.modules(), for_checkpoint))
        return model

    def refuse_untrained(self, model: nn.Module) -> None:
        """Weights that change with the seed were never trained."""
        if not self.drew:
            return
        with seeded("another build"):
            again = dict(self._call().named_parameters())
        parameters = dict(model.named_parameters())
        drawn = [name for name, one in parameters.items() if is_lazy(one) or not torch.equal(one, again.get(name, one))]
        if drawn:
            raise UserError(
                f"{len(drawn)} of the {len(parameters)} weight tensors of {self.spec} are random "
                f"({', '.join(drawn[:3])}), so it is untrained there. Give --weights, or load them where it is built. "
                "If they are meant to be random, call torch.manual_seed there first."
            )

    def _call(self) -> nn.Module:
        with users_code(f"Building {self.spec}"):
            made = self.target if isinstance(self.target, nn.Module) else self.target(**self.arguments)
        try:
            return as_module(made)
        except UserError as error:
            raise UserError(f"{self.spec} must return the model. {error}") from None

    def _checked(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        parameters: Mapping[str, inspect.Parameter] = {}
        with suppress(ValueError):  # built-in callables may have no signature
            parameters = inspect.signature(self.target).parameters
        named = {name: one for name, one in parameters.items() if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}
        takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        if not takes_any and (unknown := [key for key in arguments if key not in named]):
            raise unknown_name(f"argument of {self.spec}:", unknown[0], named)
        if needed := [name for name, one in named.items() if one.default is one.empty and name not in arguments]:
            raise UserError(f"{self.spec} needs {' and '.join(needed)}. Add --model-arg {needed[0]}=VALUE.")
        texts = [name for name, one in named.items() if one.annotation in (str, "str")]
        return {key: value if key in texts else argument_value(value) for key, value in arguments.items()}


def _builder_names(source: Source) -> list[str]:
    members = {name: one for name, one in vars(source.module).items() if callable(one) and not name.startswith("_")}
    own = [
        name for name, one in members.items() if str(getattr(one, "__module__", "")).startswith(source.module.__name__)
    ]
    return own or list(members)
