"""A faster sort for the library's FAB."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class NumpySorting(TorchFunctionMode):
    """In L2, FAB sorts every pixel at every step, which numpy does about twice as fast as torch on a CPU."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is torch.sort and kwargs == {"dim": 1} and len(args) == 1:
            values = args[0]
            if values.is_cpu and values.dtype == torch.float32 and not values.requires_grad:
                order = torch.from_numpy(values.numpy().argsort(1))
                return torch.return_types.sort((values.gather(1, order), order))
        return func(*args, **(kwargs or {}))
