"""A second device on a machine without a GPU: `cpu:1`, whose tensors cannot be mixed with those of the CPU.

The values are real, so code that branches on them runs. Branches on `device.type == "cuda"` are not reached.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_map

DEVICE = torch.device("cpu", 1)
aten = torch.ops.aten
INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}


class Placed(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        placed = cls._make_wrapper_subclass(cls, values.shape, **layout, dtype=values.dtype, device=DEVICE)
        placed.values_ = values
        return placed

    def __repr__(self):
        return f"Placed({self.values_})"

    def __deepcopy__(self, memo):
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copied).update({name: value for name, value in vars(self).items() if name != "values_"})
        return memo.setdefault(id(self), copied)

    def tolist(self):
        return self.values_.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), keywords=None):
        return run(operation, arguments, keywords or {})


def run(operation, arguments, keywords):
    """As on a GPU, a copy may cross over, and so may a CPU scalar or a CPU index into a tensor on the device."""
    placed, plain = [], []

    def unwrap(value):
        if isinstance(value, list | tuple):
            return type(value)(map(unwrap, value))
        if isinstance(value, Placed):
            placed.append(value)
            return value.values_
        if isinstance(value, torch.Tensor) and value.ndim:
            plain.append(value)
        return value

    inner, named = unwrap(arguments), {name: unwrap(value) for name, value in keywords.items()}
    if operation in INDEXING and isinstance(arguments[0], Placed):
        plain = [tensor for tensor in plain if not any(tensor is index for index in arguments[1])]
    if operation is aten.scatter.src and torch._C._current_graph_task_id() >= 0:
        plain = []  # the backward of sort makes its zeros in C++ in older releases of torch, out of this file's sight
    if placed and plain and operation is not aten.copy_.default:
        raise RuntimeError(f"Expected all tensors to be on the same device in {operation}.")
    stays = keywords["device"] == DEVICE if keywords.get("device") else bool(placed)
    if stays and named.get("device"):
        named["device"] = torch.device("cpu")
    result = operation(*inner, **named)
    if not stays or (operation is aten.copy_.default and not isinstance(arguments[0], Placed)):
        return result
    if torch.Tag.inplace_view in operation.tags:
        return return_and_correct_aliasing(operation, arguments, keywords, arguments[0])
    if operation._schema.is_mutable and arguments and result is inner[0]:
        return arguments[0]
    return tree_map(lambda value: Placed(value) if isinstance(value, torch.Tensor) else value, result)


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        return run(operation, arguments, keywords or {})


class Requests(TorchFunctionMode):
    """Catches the calls that ask for a device, some of which never reach the dispatcher."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        name, first = getattr(function, "__name__", ""), arguments[0] if arguments else None
        device = keywords.get("device") or (first.device if name == "new_tensor" else None)
        if name in ("tensor", "as_tensor", "new_tensor") and device == DEVICE:
            return Placed(function(*arguments, **keywords | {"device": "cpu"}).cpu().detach())
        if name == "__setitem__" and isinstance(first, Placed) and isinstance(arguments[2], int | float):
            arguments = (*arguments[:2], Placed(torch.tensor(arguments[2], dtype=first.dtype)))
        if function == torch.Tensor.data.__set__ and isinstance(first, Placed) and not isinstance(arguments[1], Placed):
            return torch.utils.swap_tensors(first, torch.nn.Parameter(arguments[1], first.requires_grad))  # moved back
        if device == DEVICE or name in ("to", "svd_lowrank", "one_hot"):  # the last two from within
            with Factories():
                return function(*arguments, **keywords)
        return function(*arguments, **keywords)


@contextmanager
def second_device():
    def swapping(module, *arguments, plain=torch.nn.Module._apply, **keywords):
        """Module.to keeps each parameter, as it does for a GPU."""
        with patch.object(torch.__future__, "_swap_module_params_on_conversion", True):
            return plain(module, *arguments, **keywords)

    with Requests(), patch.object(torch.nn.Module, "_apply", swapping):
        yield DEVICE
