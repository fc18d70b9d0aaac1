"""A model under evaluation: its name, and how it is put into evaluation mode and handed back."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rvbench.core.errors import Finding, UserError
from rvbench.core.model import eval_mode, frozen
from rvbench.models.exported import Exported, is_exported


@dataclass(frozen=True)
class NamedModel:
    name: str
    model: nn.Module
    recorded_accuracy: float | None = None  # clean accuracy according to its checkpoint
    settings: dict[str, Any] | None = None  # of a registered method; None for a user's own model
    changes: dict[str, Any] = field(default_factory=dict)  # the settings that differ from the profile
    origin: str = ""  # a digest of the code and arguments that built a user's model
    findings: tuple[Finding, ...] = ()  # what was suspect in loading it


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
    if isinstance(function, nn.Module):
        return [as_module(function)]
    if isinstance(function, partial):
        return _modules_used_by(function.func) + _modules_among([*function.args, *function.keywords.values()])
    if inspect.isfunction(function):
        inner = [function.__wrapped__] if hasattr(function, "__wrapped__") else []
        named = [function.__globals__.get(name) for name in function.__code__.co_names]
        with suppress(ValueError):  # a variable that is not set yet
            named += [cell.cell_contents for cell in function.__closure__ or ()]
        return _modules_among([*named, *(function.__defaults__ or ()), *map(_modules_used_by, inner)])
    owner = getattr(function, "__self__", function)
    return _modules_among([owner] if isinstance(owner, nn.Module) else [*getattr(owner, "__dict__", {}).values()])


def _modules_among(values: list[Any]) -> list[nn.Module]:
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [as_module(item) for item in items if isinstance(item, nn.Module)]


def as_module(model: Any) -> nn.Module:
    if is_exported(model):
        return Exported(model if isinstance(model, nn.Module) else model.module())
    if isinstance(model, nn.Module):
        return model
    if not callable(model) or isinstance(model, type):
        raise UserError(f"Expected a torch.nn.Module, or a function from images to logits, but got {model!r:.80}.")
    return FunctionModel(model)


def tensors_of(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


@contextmanager
def in_evaluation(model: nn.Module, device: torch.device) -> Iterator[nn.Module]:
    """The model on `device`, frozen and in evaluation mode, with gradients on. It is handed back as it came."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        attributes = [value for owner in model.modules() for value in vars(owner).values() if isinstance(value, Tensor)]
        elsewhere = any(tensor.device != device for tensor in tensors_of(model))
        if elsewhere or any(tensor.is_inference() for tensor in (*tensors_of(model), *attributes)):
            model = copy.deepcopy(model).to(device)
        try:
            stack.enter_context(eval_mode(model))
        except NotImplementedError as error:
            raise UserError(
                f"A part of the model has no evaluation mode ({error}), as with torch.export. Give the exported "
                "program alone, or export the whole model."
            ) from None
        stack.enter_context(frozen(model))
        buffers = [
            (owner, name, buffer, buffer.clone())
            for owner in model.modules()
            for name, buffer in owner.named_buffers(recurse=False)
        ]
        try:
            yield model
        finally:
            for owner, name, buffer, before in buffers:
                setattr(owner, name, buffer if torch.equal(buffer, before) else buffer.copy_(before))
