"""A model under evaluation, and its identity."""

import copy
import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rvbench.core.errors import UserError
from rvbench.core.fingerprint import tensor_digest
from rvbench.core.keys import digest
from rvbench.core.model import eval_mode, frozen
from rvbench.core.seeds import seeded
from rvbench.core.target import Target


@dataclass(frozen=True)
class Subject:
    name: str
    model: nn.Module
    recorded_accuracy: float | None = None  # clean accuracy according to its checkpoint
    settings: dict[str, Any] | None = None  # of a registered method; None for a user's own model
    changes: dict[str, Any] = field(default_factory=dict)  # the settings that differ from the profile


class FunctionModel(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Any:
        return self.function(x)


def as_module(model: object) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if not callable(model) or isinstance(model, type):
        raise UserError(f"Expected a torch.nn.Module, or a function from images to logits, but got {model!r:.80}.")
    return FunctionModel(model)


def tensors_of(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


@contextmanager
def borrowed(model: nn.Module, device: torch.device) -> Iterator[nn.Module]:
    """The model on `device`, frozen and in evaluation mode, with gradients on. It is handed back as it came."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if any(tensor.device != device or tensor.is_inference() for tensor in tensors_of(model)):
            model = copy.deepcopy(model).to(device)
        stack.enter_context(eval_mode(model))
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


def model_key(subject: Subject, target: Target, x: Tensor) -> str:
    """A digest of everything that decides the model's answers.

    A user can change a model without touching its weights, so theirs also covers its code and its output on `x`.
    """
    weights = tensor_digest(tensors_of(target.model))
    if subject.settings is not None:
        return digest(weights, subject.settings)
    with seeded("identity"), torch.no_grad():
        behaviour = tensor_digest([target(x)])
    return digest(weights, behaviour, source_digests({type(module) for module in target.model.modules()}))


def source_digests(classes: set[type]) -> list[str]:
    """Of the files that define those classes which are neither torch's nor ours."""
    digests = set()
    for defined in classes:
        if defined.__module__.partition(".")[0] not in ("torch", "rvbench"):
            with suppress(OSError, TypeError):  # typed at a prompt
                digests.add(hashlib.sha256(Path(inspect.getfile(defined)).read_bytes()).hexdigest())
    return sorted(digests)
