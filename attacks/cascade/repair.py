"""Runs a model so that its gradient survives, without changing any value that it computes.

This is BPDA (Athalye, Carlini and Wagner, 2018) applied to single operations, so nobody has to declare them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_STAIRCASES = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn"}
_DENSE_LAYERS = {"linear", "matmul", "mm", "addmm", "einsum"}


class _WithGradientOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, stand_in: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def _finite(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.nan_to_num(0.0, 0.0, 0.0)


class Repair(TorchFunctionMode):
    """Active for one pass over `x`. Afterwards `repairs` names what it did, and `heads` has the inner logits."""

    def __init__(self, x: Tensor, classes: int, *, mend: bool = True, drop_nans: bool = False) -> None:
        super().__init__()
        self.x, self.classes, self.mend, self.drop_nans = x, classes, mend, drop_nans
        self.repairs: set[str] = set()
        self.heads: list[Tensor] = []

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if not self.mend:
            return self._noting_heads(name, func(*args, **kwargs))
        if name == "_set_grad_enabled":
            self.repairs |= set() if args[0] else {"no_grad"}
            return func(True)
        if name in ("numpy", "__array__"):
            return func(args[0].detach(), *args[1:], **kwargs)
        if torch.is_inference_mode_enabled():
            self.repairs.add("inference_mode")
        with torch.inference_mode(False), torch.enable_grad():
            if args and self._is_cut_off_image(args[0]) and not name.startswith("__get"):
                self.repairs.add("a step that cuts the gradient")
                args = (_WithGradientOf.apply(args[0].clone(), self.x.to(args[0].dtype)), *args[1:])
            return self._noting_heads(name, self._call(name, func, args, kwargs))

    def _call(self, name: str, func: Callable, args: tuple, kwargs: dict) -> Any:
        tracked = bool(args) and isinstance(args[0], Tensor) and args[0].requires_grad
        if tracked and name.removesuffix("_") in _STAIRCASES:
            self.repairs.add("rounding")
            stepped = _WithGradientOf.apply(func(args[0].detach().clone(), *args[1:], **kwargs), args[0])
            return args[0].copy_(stepped) if name.endswith("_") else stepped
        if tracked and name == "detach" and args[0].shape == (len(self.x), self.classes):
            self.repairs.add("detached logits")
            return args[0]
        result = func(*args, **kwargs)
        if self.drop_nans and isinstance(result, Tensor) and result.grad_fn is not None:
            # Cleaned as it leaves each operation, before it can be added to the sound gradient of another path.
            result.grad_fn.register_hook(lambda gradients, _: tuple(map(_finite, gradients)))
        return result

    def _is_cut_off_image(self, value: object) -> bool:
        """A tensor that looks like the input but has lost its link to it, as after numpy, uint8 or a threshold."""
        if not isinstance(value, Tensor) or value.requires_grad or not value.is_floating_point():
            return False
        if value.shape != self.x.shape or value.device != self.x.device:
            return False
        return bool(
            torch.corrcoef(torch.stack([value[:4].flatten().float(), self.x.detach()[:4].flatten()]))[0, 1] > 0.5
        )

    def _noting_heads(self, name: str, result: Any) -> Any:
        is_dense = name in _DENSE_LAYERS and isinstance(result, Tensor)
        if is_dense and result.shape == (len(self.x), self.classes):
            self.heads.append(result.clone())
        return result
