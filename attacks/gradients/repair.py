"""Runs a model so that its gradient survives, without changing any value that it computes.

This is BPDA (Athalye, Carlini and Wagner, 2018) applied to single operations, so nobody has to declare them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rvbench.attacks.gradients.quantized import in_floating_point, is_quantized_operation
from rvbench.core.devices import attempt

_STAIRCASES = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn"}
_CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max"}
THRESHOLDS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}  # whether the result rises or falls with the first argument
_CASTS = {"to", "type", "type_as", "float", "double", "half", "int", "long", "short", "char", "byte", "dequantize"}
_CASTS |= {"quantize_per_tensor", "dequantize_per_tensor"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "truediv"}
_AUGMENTED = {"__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ifloordiv__", "__imod__", "__ipow__"}
_DENSE_LAYERS = {"linear", "matmul", "mm", "addmm", "einsum"}
_DECISIONS = {"argmax", "max", "topk", "softmax", "log_softmax"}


class WithGradientOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, stand_in: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def _finite(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.nan_to_num(0.0, 0.0, 0.0)


def _is_tracked(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def acts_on_original(name: str) -> bool:
    """What is written to a copy would be lost."""
    return name.startswith(("__get", "__set")) or name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))


class Repair(TorchFunctionMode):
    """Active for one pass over `x`. Afterwards `repairs` names what it did, and `heads` has the inner logits."""

    def __init__(
        self, x: Tensor, classes: int, *, mend: bool = True, drop_nans: bool = False, boost: int | None = None
    ) -> None:
        """`boost` is a column of the inner logits that is made to win. That alone changes the model's answer."""
        super().__init__()
        self.boost = boost
        self.x, self.classes, self.mend, self.drop_nans = x, classes, mend, drop_nans
        self.repairs: set[str] = set()
        self._dense: list[Tensor] = []
        self._decided_on: list[Tensor] = []
        # A boolean, integer or quantised tensor cannot carry a gradient, so a floating-point twin carries it along.
        self._twins: dict[int, tuple[Tensor, Tensor, str]] = {}

    @property
    def heads(self) -> list[Tensor]:
        """The outputs of dense layers with one column for each class or, without any, what entered a decision."""
        found = self._dense or self._decided_on[:1]
        return [head for head in found if head.ndim == found[-1].ndim]

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if not self.mend:
            return self._noting_heads(name, args, func(*args, **kwargs))
        if name == "_set_grad_enabled":
            self.repairs |= set() if args[0] else {"no_grad"}
            return func(True)
        if name in ("numpy", "__array__"):
            return func(args[0].detach(), *args[1:], **kwargs)
        if torch.is_inference_mode_enabled():
            self.repairs.add("inference_mode")
        with torch.inference_mode(False), torch.enable_grad():
            if args and not acts_on_original(name) and self._is_cut_off_image(args[0]):
                self.repairs.add("a step that cuts the gradient")
                args = (WithGradientOf.apply(args[0].clone(), self.x.to(args[0].dtype)), *args[1:])
            return self._noting_heads(name, args, self._call(name, func, args, kwargs))

    def _call(self, name: str, func: Callable, args: tuple, kwargs: dict) -> Any:
        tracked, stem = bool(args) and _is_tracked(args[0]), name.removesuffix("_")
        has_number_bounds = not any(map(_is_tracked, (*args[1:], *kwargs.values())))
        if tracked and (stem in _STAIRCASES or (stem in _CLAMPS and has_number_bounds)):
            self.repairs.add("a clamp" if stem in _CLAMPS else "rounding")
            value = func(args[0].detach().clone(), *args[1:], **kwargs)
            # A value that lies exactly on a clamp's bound can still move inwards.
            value = WithGradientOf.apply(value, args[0] * (value == args[0]) if stem in _CLAMPS else args[0])
            return args[0].copy_(value) if name.endswith("_") else value
        if tracked and name == "detach" and args[0].shape == (len(self.x), self.classes):
            self.repairs.add("detached logits")
            return args[0]
        if is_quantized_operation(func) or name == "quantize_per_tensor":
            result = func(
                *tree_map_only(Tensor, lambda each: each.detach() if _is_tracked(each) else each, args), **kwargs
            )
        else:
            result = func(*args, **kwargs)
        if isinstance(result, Tensor) and not result.requires_grad and not name.startswith("__get__"):
            result = self._continued(name.strip("_"), func, args, kwargs, result)
        if self.drop_nans and isinstance(result, Tensor) and result.grad_fn is not None:
            # Cleaned as it leaves each operation, before it can be added to the sound gradient of another path.
            result.grad_fn.register_hook(lambda gradients, _: tuple(map(_finite, gradients)))
        return result

    def _continued(self, name: str, func: Callable, args: tuple, kwargs: dict, result: Tensor) -> Tensor:
        """Give a result without a gradient that of its floating-point twin, if it has one."""
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        causes = [self._twins[id(each)][2] for each in tensors if id(each) in self._twins]
        if not causes and not any(map(_is_tracked, tensors)):
            return result
        twin = attempt(lambda: self._twin_of(name, func, args, kwargs, result, follows_twin=bool(causes)))
        if twin is None or twin.shape != result.shape or not twin.requires_grad:
            return result
        is_int8 = result.is_quantized or is_quantized_operation(func)
        cause = (
            "int8 layers" if is_int8 else causes[0] if causes else "thresholds" if name in THRESHOLDS else "rounding"
        )
        if result.is_quantized:
            value = result.dequantize()
            twin = WithGradientOf.apply(value, twin * ((twin - value).abs() <= result.q_scale()))  # not if saturated
        if result.is_quantized or not result.is_floating_point():
            self._twins[id(result)] = result, twin, cause
            return result
        self.repairs.add(cause)
        return WithGradientOf.apply(result, twin.to(result.dtype))

    def _twin_of(
        self, name: str, func: Callable, args: tuple, kwargs: dict, result: Tensor, *, follows_twin: bool
    ) -> Tensor | None:
        floats = list(tree_map_only(Tensor, self._as_float, args))
        if is_quantized_operation(func):
            return in_floating_point(name, floats, kwargs)
        if name in _CASTS:
            is_whole = not result.is_quantized and not result.is_floating_point()
            return WithGradientOf.apply(result.to(floats[0].dtype), floats[0]) if is_whole else floats[0]
        if name == "clamp" and follows_twin and not result.is_quantized:
            return floats[0] * (result == args[0])  # a value on the bound can still move inwards
        if name in THRESHOLDS:
            distance = THRESHOLDS[name] * (floats[0] - floats[1])
            spread = distance.detach().std().nan_to_num(1.0).clamp_min(1e-30) if distance.numel() > 1 else 1.0
            return torch.sigmoid(2 * distance / spread)
        if name == "where" and follows_twin:
            return floats[0] * floats[1] + (1 - floats[0]) * floats[2]
        if result.is_quantized or (follows_twin and name in _ARITHMETIC):
            return func(*floats, **kwargs)
        return None

    def _as_float(self, value: Tensor) -> Tensor:
        """A copy, because the operation may work in place."""
        if id(value) in self._twins:
            return self._twins[id(value)][1].clone()
        return value.dequantize() if value.is_quantized else value.clone()

    def _is_cut_off_image(self, value: object) -> bool:
        """A tensor that looks like the input but has lost its link to it, as after numpy."""
        if not isinstance(value, Tensor) or value.requires_grad or not value.is_floating_point():
            return False
        if value.shape != self.x.shape or value.device != self.x.device:
            return False
        return bool(
            torch.corrcoef(torch.stack([value[:4].flatten().float(), self.x.detach()[:4].flatten()]))[0, 1] > 0.5
        )

    def _noting_heads(self, name: str, args: tuple, result: Any) -> Any:
        if name in _DENSE_LAYERS and self._could_be_logits(result):
            self._dense.append(result.clone())
            if self.boost is not None:
                return result + 1e3 * (1 + result.abs().max()) * (
                    torch.arange(self.classes, device=result.device) == self.boost
                )
        elif name in _DECISIONS and args and self._could_be_logits(args[0]):
            self._decided_on.append(args[0].clone())
        return result

    def _could_be_logits(self, value: object) -> bool:
        is_scores = isinstance(value, Tensor) and value.is_floating_point() and value.ndim in (2, 3)
        return is_scores and value.shape[-1] == self.classes  # type: ignore[attr-defined]
