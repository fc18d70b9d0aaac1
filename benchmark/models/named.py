"""A model under evaluation: its name, and whatever a user gave as a module."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rvbench.core.code_digest import closure_of, is_library, names_in
from rvbench.core.errors import Finding, UserError
from rvbench.core.uncompiled import unwrapped
from rvbench.models.exported import Exported, Portable, is_exported
from rvbench.records.schema import Training


@dataclass(frozen=True)
class NamedModel:
    name: str
    model: nn.Module
    recorded_accuracy: float | None = None  # clean accuracy according to its checkpoint
    settings: dict[str, Any] | None = None  # of a registered method; None for a user's own model
    changes: dict[str, Any] = field(default_factory=dict)  # the settings that differ from the profile
    code: list[str] = field(default_factory=list)  # digests of the plug-ins among the methods that made it
    arguments: Mapping[str, Any] = field(default_factory=dict)  # that a user's model was built with
    folder: Path | None = None  # where a user's model finds what it imports
    findings: tuple[Finding, ...] = ()  # what was suspect in loading it
    training: Training | None = None  # of a defense
    scaled_to: tuple[int, ...] = ()  # the shape of an image inside the model, which decides how many fit in memory

    def names(self) -> Any:
        """The fields by which a record names this model."""
        names = {"defense": self.name, "defense_changes": self.changes}
        if self.settings is None:
            return {**names, "own_model": True}
        return {**names, "training": self.training} if self.training else names

    @property
    def is_built_in(self) -> bool:
        return self.settings is not None and not self.code


class FunctionModel(nn.Module):
    """A function as a module. The modules that it uses count as its own, so they too go into evaluation mode."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function
        self.used = nn.ModuleList(_modules_used_by(function))
        self.randomized = getattr(function, "randomized", False)

    def forward(self, x: Tensor) -> Any:
        return self.function(x)


def _modules_used_by(function: Any) -> list[nn.Module]:
    """Directly, or through the user's other functions and objects."""
    reached, seen = [function], {id(function)}
    for value in reached:  # the list grows on the way
        for part in _parts_of(value):
            if id(part) not in seen:
                seen.add(id(part))
                reached.append(part)
    modules = (value for value in reached if isinstance(value, nn.Module))
    return [Exported(module) if is_exported(module) else module for module in modules]


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, nn.Module | ModuleType):
        return []
    if isinstance(value, dict | list | tuple):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__self__] if isinstance(value.__self__, nn.Module) else [value.__self__, value.__func__]
    if isinstance(value, FunctionType):
        if is_library(value.__globals__.get("__name__", "")):
            return [vars(value).get("__wrapped__"), *closure_of(value)]
        names = names_in(value.__code__)
        named = [*map(value.__globals__.get, names), *closure_of(value), value.__defaults__, value.__kwdefaults__]
        files = [module for module in named if isinstance(module, ModuleType) and not is_library(module.__name__)]
        return [*named, *(vars(module).get(name) for module in files for name in names)]
    if isinstance(value, type):
        return [] if is_library(value.__module__) else [*vars(value).values(), *value.__bases__]
    attributes = list(getattr(value, "__dict__", {}).values())
    if is_library(type(value).__module__):  # such as a namespace or a pipeline, which is searched no deeper
        return [attribute for attribute in attributes if isinstance(attribute, nn.Module)]
    return [*attributes, type(value)]


def as_module(model: Any) -> nn.Module:
    if is_exported(model):
        return Exported(model) if isinstance(model, nn.Module) else Portable(model)
    if isinstance(model, nn.Module):
        return unwrapped(model)
    if not callable(model) or isinstance(model, type):
        raise UserError(f"Expected a torch.nn.Module, or a function from images to logits, but got {model!r:.80}.")
    return FunctionModel(model)


def copy_for_checkpoint(model: nn.Module) -> nn.Module:
    """A copy shares the functions that its modules hold, and those may go on calling the original's layers."""
    twin, originals = copy.deepcopy(model), {module for module in model.modules() if tensors_of(module)}
    for value in tree_leaves([vars(module) for module in twin.modules()]):
        if isinstance(value, FunctionType | partial) and originals.intersection(_modules_used_by(value)):
            raise UserError(
                f"The model holds a function, {getattr(value, '__qualname__', 'a partial')}, that would not use the "
                "weights of --weights. Make it a method, or give --model FILE.py:NAME for a function that makes a new "
                "model."
            )
    return twin


def tensors_of(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]
