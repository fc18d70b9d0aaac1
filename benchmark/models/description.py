"""A digest of what a model is made of: its code, attributes and closures, and all that these refer to.

It tells models apart where no probe can, as with a threshold that acts only on attacked images.
"""

import dis
import gc
import hashlib
import re
import uuid
import weakref
from contextvars import ContextVar
from functools import _lru_cache_wrapper
from types import BuiltinMethodType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rvbench.core.code_digest import Walk, names_in, own_packages, with_inner
from rvbench.core.keys import digest
from rvbench.core.uncompiled import without_compilation
from rvbench.models.exported import Portable
from rvbench.models.named import FunctionModel, tensors_of

# Their version stands for their code, which leads to caches and registries that change as they run.
_KNOWN_BY_VERSION = {"torchvision", "timm", "transformers"}

# These say how a model runs and where, and not what it computes.
_INCIDENTAL = ("_compiled_call_impl", "_is_torch_compile")


def description_of(model: nn.Module, *more: Any) -> str:
    """Call it before any pass, which may change a counter or a cache. The weights have a digest of their own."""
    makers = [part.function if isinstance(part, FunctionModel) else type(part) for part in model.modules()]
    packages = own_packages(getattr(maker, "__module__", None) or "builtins" for maker in makers)
    try:
        return _ModelWalk(packages - _KNOWN_BY_VERSION, tensors_of(model)).digest_of((model, *more))
    except Exception:  # a user's object can raise anything; what cannot be read is the same as nothing else
        return uuid.uuid4().hex


class _ModelWalk(Walk):
    reads_private_attributes = True

    def __init__(self, packages: set[str], weights: list[Tensor]) -> None:
        super().__init__(packages)
        self.weights = {id(tensor): place for place, tensor in enumerate(weights)}
        self.names: set[str] = set()

    def digest_of(self, value: Any) -> str:
        """A user's module may also be held as an attribute. Of such a one, all counts that any of the code names."""
        self.refer(value)
        described: list[Any] = []
        members = []
        while len(described) < len(self.objects):
            described.append(self.describe(self.objects[len(described)]))
            if len(described) == len(self.objects):
                members = [self.named_members(each) for each in tuple(self.objects) if isinstance(each, ModuleType)]
        return digest(described, members)

    def named_members(self, module: ModuleType) -> Any:
        names = sorted(self.names & vars(module).keys()) if self.is_own(module.__name__) else []
        return self.refer(tuple((name, vars(module)[name]) for name in names if name[:2] != "__"))

    def refer(self, value: Any) -> Any:
        return super().refer(without_compilation(value))

    def code(self, code: CodeType, docstring: str | None = None) -> Any:
        self.names.update(names_in(code))
        return super().code(code, docstring)

    def globals_in(self, code: CodeType) -> list[str]:
        """No attributes, or `self.eps` would make a new model at each turn of a notebook's loop over `eps`."""
        steps = (step for part in with_inner(code) for step in dis.get_instructions(part))
        return [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]

    def contents(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.weights[id(value)] if id(value) in self.weights else self.tensor(value)
        if isinstance(value, BuiltinMethodType):
            return self.refer((value.__name__, value.__self__))
        if isinstance(value, ContextVar):
            return self.refer(value.get(None))
        if isinstance(value, _lru_cache_wrapper) and self.is_own(value.__module__):  # it may hold what a file said
            return self.refer(gc.get_referents(value))
        if isinstance(value, weakref.ref):
            return self.refer(value())
        if isinstance(value, torch.ScriptFunction | torch.ScriptMethod):
            return _script_text(value)
        if isinstance(value, torch.ScriptObject):  # such as int8 weights
            return self.refer(value.__getstate__())
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:  # it may be as large as a training set
            return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        return super().contents(value)

    def tensor(self, value: Tensor) -> Any:
        return super().contents(value.dequantize() if value.is_quantized else value.detach().to_dense())

    def attributes(self, value: Any) -> Any:
        if isinstance(value, torch.jit.ScriptModule):
            return self.scripted(value)
        if isinstance(value, torch.fx.GraphModule):  # the rest is what the tracer noted on its way
            used = [node.target.partition(".")[0] for node in value.graph.nodes if node.op == "get_attr"]
            called = [node.target for node in value.graph.nodes if isinstance(node.target, FunctionType)]
            hooks = (*value._forward_pre_hooks.values(), *value._forward_hooks.values())
            return self.refer((value.code, value._modules, [getattr(value, name) for name in used], called, hooks))
        return super().attributes(value)

    def counts(self, owner: Any, name: str, value: Any) -> bool:
        if isinstance(owner, Portable) and name == "_exported":  # its module is described
            return False
        is_its_method = name == "forward" and getattr(value, "__self__", None) is owner
        return name not in _INCIDENTAL and not (is_its_method and value.__func__ is type(owner).forward)

    def scripted(self, module: Any) -> Any:
        """TorchScript keeps code and attributes outside Python."""
        methods = [module._c._get_method(name) for name in module._c._method_names()]
        names = {name for method in methods for name in re.findall(r'name="(\w+)"', str(method.graph))}
        read = [getattr(module, name, None) for name in sorted(names)]
        constants = [method.code_with_constants[1] for method in methods]
        return self.refer((methods, read, constants, dict(module.named_children())))


def _script_text(function: Any) -> str:
    """Line numbers do not count, and nor does the process's counter of classes."""
    return re.sub(r" #.*|\.___torch_mangle_\d+", "", str(function.inlined_graph))
