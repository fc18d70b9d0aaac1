"""A model without torch.compile, which would compile it again for each of an attack's batch sizes, modes and copies.

torch's own switch, the stance `force_eager`, is of no use here: it does not reach workers, and under it `torch.cond`
loses its gradient.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

from torch import nn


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


def _original(function: Any) -> Any:
    return _original(function.__wrapped__) if _is_compiled(function) else function


def _is_compiled(value: Any) -> bool:
    """By where its code is, since a user's decorator around a compiled function copies all of its attributes."""
    is_wrapper = isinstance(value, FunctionType) and hasattr(value, "__wrapped__")
    return is_wrapper and value.__globals__.get("__name__") == "torch._dynamo.eval_frame"
