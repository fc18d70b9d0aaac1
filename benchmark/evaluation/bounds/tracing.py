"""From a model to its graph, by watching the low-level operations of one real pass, hooks and wrappers included."""

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rvbench.core.errors import UserError
from rvbench.core.model import as_logits, input_dtype
from rvbench.evaluation.bounds.graph import Node, unsupported
from rvbench.evaluation.bounds.memory import Memory
from rvbench.evaluation.bounds.operations import RULES
from rvbench.models.exported import Exported

# Operations that only move numbers, and those that read no numbers at all.
COPIES = {"clone", "cat", "stack", "constant_pad_nd", "flip", "repeat", "copy"}
SHAPE_ONLY = {"_unsafe_view", "_assert_tensor_metadata", "empty_like", "zeros_like", "ones_like", "new_zeros"}
# Ways for Python to read a tensor's numbers without any low-level operation.
EXITS = {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage", "apply_", "map_"}


def trace(model: nn.Module, image: Tensor, device: torch.device) -> list[Node]:
    """The graph for images like this one (C, H, W), with its constants on `device`."""
    # Two images show which axis is the batch. An exported program gets a batch that it need not pad or split.
    sizes = [min(max(2, part.smallest), part.largest) for part in model.modules() if isinstance(part, Exported)]
    x = image.to(input_dtype(model)).repeat(max(sizes, default=2), 1, 1, 1)
    recorder, states = _Recorder(Memory(x, device)), _random_states()
    with torch.no_grad(), _Exits(recorder), recorder:
        output = model(x)
    if recorder.refusal:
        raise recorder.refusal
    if states != _random_states():
        raise unsupported("random numbers")
    with recorder:  # it may convert the type
        logits = as_logits(output, len(x))
    if not recorder.memory.varies(logits):
        raise unsupported("code outside torch's operations to compute its logits")
    recorder.memory.node_of(logits, new=True)
    return recorder.memory.graph


class _Recorder(TorchDispatchMode):
    """A refusal is kept until the pass is over, because the model might catch an exception and go on."""

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self.memory = memory
        self.refusal: UserError | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd) and _name(func) not in RULES:
            with self:  # in inference mode, operations such as linear arrive whole
                return func.decompose(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            record = self._unless_refused(lambda: self._prepare(func, args, kwargs))
            output = func(*args, **kwargs)
            if record:
                self._unless_refused(lambda: record(output[0] if isinstance(output, tuple) else output))
        return output

    def _unless_refused(self, work: Callable[[], Any]) -> Any:
        try:
            return None if self.refusal else work()
        except UserError as error:
            self.refusal = error
            return None

    def _prepare(self, func: Any, args: Any, kwargs: Any) -> Callable[[Tensor], None] | None:
        """Read the arguments, and return what is to be done with the output."""
        memory, name, schema = self.memory, _name(func), func._schema.arguments
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise unsupported(f"random numbers ({name})")
        is_view = func.is_view or (torch.Tag.inplace_view in func.tags and "resize" not in name)
        if is_view or name in SHAPE_ONLY:
            return None
        if not any(map(memory.varies, tree_leaves((args, kwargs)))):
            return None
        given = {argument.name: argument.default_value for argument in schema}
        given |= dict(zip(given, args, strict=False)) | kwargs
        if any(argument.is_out for argument in schema):
            raise unsupported(f"{name} with out=")
        if name in RULES:
            node = RULES[name](memory, given)
            return lambda output: memory.define(output, node)
        if name == "copy" and given["self"].dtype != given["src"].dtype:
            raise unsupported("copy_ to another type")
        if name in COPIES:
            plain = given | {"value": 0} if "value" in given else given
            positional = [plain[argument.name] for argument in schema if not argument.kwarg_only]
            serials = func(*tree_map_only(Tensor, lambda tensor: memory.serials(tensor).clone(), positional))
            return lambda output: memory.write(output, serials)
        if name == "_local_scalar_dense":
            raise unsupported("a number computed from the image in Python (item, or an if)")
        raise unsupported(f"the operation {name.lstrip('_').removesuffix('_with_indices')}")


class _Exits(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Even a constant is refused in numpy, which could write to it later or see what torch writes to it.
        name = getattr(func, "__name__", "")
        if name in EXITS and (name != "tolist" or self.recorder.memory.holds(args[0])):
            self.recorder.refusal = self.recorder.refusal or unsupported(f"{name}, which takes numbers out of torch")
        return func(*args, **(kwargs or {}))


def _name(func: Any) -> str:
    """The same for an operation and its form in place. Operations that are not torch's own keep their namespace."""
    return func._schema.name.removeprefix("aten::").removesuffix("_")


def _random_states() -> bytes:
    return pickle.dumps([np.random.get_state(), random.getstate()])
