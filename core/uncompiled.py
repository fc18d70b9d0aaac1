"""A model without torch.compile, which would compile it again for each of an attack's batch sizes, modes and copies.

torch's own switch, the stance `force_eager`, is of no use here: it does not reach workers, and under it `torch.cond`
loses its gradient.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

from torch import nn

from rvbench.core.errors import UserError
from rvbench.core.model import Ensemble, Guarded

_DECLARED = ("randomized", "surrogate", "logit_draws")


@contextmanager
def uncompiled(model: nn.Module) -> Iterator[None]:
    """Wrappers stay in their places, because hooks, the names of weights and a user's functions refer to them."""
    with ExitStack() as stack:
        for attributes in map(vars, model.modules()):
            plain = {name: _original(value) for name, value in attributes.items() if _is_compiled(value)}
            if "dynamo_ctx" in attributes:  # with which each copy of a wrapper, also on a worker, compiles itself
                plain["dynamo_ctx"] = _original
            stack.callback(attributes.update, {name: attributes[name] for name in plain})
            attributes.update(plain)
        yield


def without_compilation(value: Any) -> Any:
    """The module or function that was compiled, where compiling is all that was done to it."""
    if _is_compiled_module(value) and _adds_nothing(value):
        return without_compilation(value._orig_mod)
    return _original(value)


def unwrapped(model: nn.Module) -> nn.Module:
    """The wrappers for compiled and parallel models hide a detector, members and whatever else a model declares."""
    wrappers, inner = [], model
    while _is_compiled_module(inner) or type(inner) in (nn.DataParallel, nn.parallel.DistributedDataParallel):
        wrappers.append(inner)
        inner = next(inner.children())
    if not isinstance(inner, Guarded | Ensemble) and not any(getattr(inner, name, None) for name in _DECLARED):
        return model
    if not all(map(_adds_nothing, wrappers)):
        raise UserError(
            f"The {type(model).__name__} around this {type(inner).__name__} hides what it tells attacks, and cannot be "
            "taken off, because it has hooks or a forward of its own. Put those on the model inside."
        )
    return inner


def _is_compiled_module(value: Any) -> bool:
    return type(value).__name__ == "OptimizedModule"  # importing the class takes a second


def _adds_nothing(wrapper: nn.Module) -> bool:
    home = getattr(_original(wrapper.forward), "__globals__", {}).get("__name__", "")
    has_hooks = any(hooks for name, hooks in vars(wrapper).items() if name.endswith(("ward_hooks", "ward_pre_hooks")))
    return home.startswith(("torch._dynamo.", "torch.nn.")) and not has_hooks


def _original(function: Any) -> Any:
    return _original(function.__wrapped__) if _is_compiled(function) else function


def _is_compiled(value: Any) -> bool:
    """By where its code is, since a user's decorator around a compiled function copies all of its attributes."""
    is_wrapper = isinstance(value, FunctionType) and hasattr(value, "__wrapped__")
    return is_wrapper and value.__globals__.get("__name__") == "torch._dynamo.eval_frame"
