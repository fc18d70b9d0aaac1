"""A model is borrowed: moved, frozen and put into evaluation mode, and then handed back as it came."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map_only

from rvbench.core.errors import UserError
from rvbench.core.model import eval_mode, frozen
from rvbench.core.uncompiled import uncompiled
from rvbench.models.tracebacks import describe_error

Place = tuple[nn.Module, str]


def held_by(model: nn.Module) -> dict[Place, Any]:
    """Parameters, buffers, and plain attributes that are tensors or collections of them."""
    held: dict[Place, Any] = {}
    for owner in model.modules():
        plain = {name: value for name, value in vars(owner).items() if name not in ("_parameters", "_buffers")}
        for name, value in (*owner._parameters.items(), *owner._buffers.items(), *plain.items()):
            if _tensors_in(value):
                held[owner, name] = value
    return held


def held_tensors(model: nn.Module) -> list[Tensor]:
    tensors = (tensor for value in held_by(model).values() for tensor in _tensors_in(value))
    return list({id(tensor): tensor for tensor in tensors}.values())


def _tensors_in(value: Any) -> list[Tensor]:
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
    return [item for item in items if isinstance(item, Tensor) and not is_lazy(item)]


@contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    """Whatever the block does to the model's tensors is undone. The copies wait on the CPU."""
    held = held_by(model)
    saved = [
        (tensor, tensor.data, tensor.detach().to("cpu", copy=True), tensor.grad if tensor.is_leaf else None)
        for tensor in held_tensors(model)
        if not tensor.is_inference() and tensor.layout == torch.strided
    ]
    leaves = [tensor for tensor, *_ in saved if tensor.is_leaf]
    for tensor in leaves:
        tensor.grad = None
    try:
        yield
    finally:
        for tensor in leaves:
            if not tensor.is_leaf:  # it was written to in place while an attack had gradients on
                tensor.detach_()
        for tensor, data, values, gradient in saved:
            if not torch.equal(data.cpu(), values):
                data.copy_(values)
            if tensor.is_leaf:
                tensor.data = data
                tensor.grad = gradient
        for (owner, name), value in held.items():
            if getattr(owner, name, None) is not value:
                setattr(owner, name, value)


def _move(model: nn.Module, device: torch.device) -> None:
    """In place, since a function calls the modules that it knows and some modules cannot be copied."""
    usable: dict[int, Tensor] = {}

    def convert(tensor: Tensor) -> Tensor:
        if id(tensor) not in usable:
            moved = tensor.detach().to(device, copy=True) if is_unfit(tensor) else tensor
            is_new_parameter = isinstance(tensor, nn.Parameter) and moved is not tensor
            usable[id(tensor)] = nn.Parameter(moved, requires_grad=False) if is_new_parameter else moved
        return usable[id(tensor)]

    def is_unfit(tensor: Tensor) -> bool:
        return tensor.is_inference() or tensor.device != device

    for (owner, name), value in held_by(model).items():
        if any(tensor.is_inference() for tensor in _tensors_in(value)):  # autograd cannot save these
            setattr(owner, name, tree_map_only(Tensor, convert, value))
    if any(map(is_unfit, held_tensors(model))):
        model.to(device)
        for (owner, name), value in held_by(model).items():
            if any(map(is_unfit, _tensors_in(value))):
                setattr(owner, name, tree_map_only(Tensor, convert, value))


def _place(model: nn.Module, device: torch.device) -> None:
    if device != torch.device("cpu") and _has_packed_weights(model):
        raise UserError(f"The model has torch's quantised layers, which cannot run on {device}. Use --device cpu.")
    try:
        _move(model, device)
    except (RuntimeError, TypeError) as error:  # such as a type that the device lacks
        raise UserError(f"The model cannot be moved to {device}: {describe_error(error)}. Use --device cpu.") from error


def _has_packed_weights(model: nn.Module) -> bool:
    """They are no tensors, so they would stay on the CPU unnoticed."""
    values = (value for module in model.modules() for value in vars(module).values())
    return any(".quantized." in value._type().qualified_name() for value in values if type(value) is torch.ScriptObject)


@contextmanager
def in_evaluation(model: nn.Module, device: torch.device) -> Iterator[nn.Module]:
    """The model on `device`, uncompiled, frozen and in evaluation mode, with gradients on."""
    if any(map(is_lazy, model.parameters())):
        raise UserError("The model has lazy layers that have no weights yet. Load its trained weights first.")
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(uncompiled(model))
        stack.enter_context(restored(model))
        _place(model, device)
        for module in model.modules():
            if isinstance(module, nn.DataParallel):  # it would scatter to GPUs that a worker cannot see
                stack.callback(setattr, module, "device_ids", module.device_ids)
                module.device_ids = []
        try:
            stack.enter_context(eval_mode(model))
        except NotImplementedError as error:
            raise UserError(
                f"A part of the model has no evaluation mode ({error}), as with torch.export. Give the exported "
                "program alone, or export the whole model."
            ) from None
        for module in model.modules():
            if type(module) in (nn.RNN, nn.LSTM, nn.GRU):  # cuDNN differentiates these only in training mode
                for name, value in (("training", True), ("dropout", 0.0)):
                    stack.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, value)
        stack.enter_context(frozen(model))
        yield model
