"""Gradients that look past the nearest kink of each activation, while every value stays as it is.

A ReLU that is just off passes no gradient, although a point within the radius could switch it on, so a search stalls
at local optima. Here its derivative is averaged over an interval that shrinks from step to step of a run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rvbench.attacks.ascent import LossAndMargin, Objective, input_gradient
from rvbench.core.devices import attempt
from rvbench.core.threat import Threat

_ACTIVATIONS = {"relu", "leaky_relu", "relu6", "hardtanh", "gelu", "silu"}


class _WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, activation: Callable[[Tensor], Tensor], slope: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        if (result := activation(z)) is z:
            ctx.mark_dirty(z)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.saved_tensors[0], None, None


def _slope(name: str, z: Tensor, width: float, settings: Sequence[Any], named: dict[str, Any]) -> Tensor:
    def ramp(distance: Tensor) -> Tensor:  # a sigmoid's tails would give subnormal numbers, which are slow on a CPU
        return functional.hardsigmoid(distance * (1.3 / width), inplace=True)

    def setting(index: int, key: str, default: float) -> float:
        return settings[index] if index < len(settings) else named.get(key, default)

    if name == "relu":
        return ramp(z)
    if name == "leaky_relu":
        low = setting(0, "negative_slope", 0.01)
        return ramp(z).mul_(1 - low).add_(low)
    if name in ("relu6", "hardtanh"):
        low, high = (0, 6) if name == "relu6" else (setting(0, "min_val", -1), setting(1, "max_val", 1))
        return ramp(z - low).sub_(ramp(z - high))
    derivative, own_width = (
        (torch.ops.aten.gelu_backward, 0.4) if name == "gelu" else (torch.ops.aten.silu_backward, 0.7)
    )
    return derivative(z.new_ones(()).expand_as(z), z * (1 + (width / own_width) ** 2) ** -0.5)


class _Activations(TorchFunctionMode):
    """Active for one pass. It softens each activation by the next of `widths`, or notes its input if there are none."""

    def __init__(self, widths: Iterator[float] | None = None) -> None:
        super().__init__()
        self.widths = widths
        self.inputs: list[Tensor] = []

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0].removesuffix("_"), kwargs or {}
        if name in _ACTIVATIONS and args and args[0].requires_grad and torch.is_grad_enabled():
            z, *settings = args
            if self.widths is None:
                self.inputs.append(z.detach().clone())
            elif (width := next(self.widths, 0.0)) > 1e-20:
                slope = _slope(name, z.detach(), width, settings, kwargs)
                return _WithSlope.apply(z, lambda given: func(given, *settings, **kwargs), slope)
        return func(*args, **kwargs)


def softened(objective: Objective, widths: Sequence[float], shares: Sequence[float]) -> Objective:
    """`objective` for one run. Its first call is softened by the first share of `widths`, and so on while they last."""
    remaining = iter(shares)

    def soft(points: Tensor, rows: Tensor) -> LossAndMargin:
        with softening(widths, next(remaining, 0.0)):
            return objective(points, rows)

    return soft


def softening(widths: Sequence[float], share: float) -> AbstractContextManager:
    return _Activations(share * width for width in widths) if widths and share else nullcontext()


def activation_widths(objective: Objective, x: Tensor, threat: Threat) -> list[float]:
    """How far one full step moves the input of each activation. Empty where softening would not be faithful."""

    def measure() -> list[float]:
        with _Activations() as clean:
            gradient, plain = input_gradient(objective, x)
        if not clean.inputs:
            return []
        step = threat.project(x + threat.eps * threat.direction(gradient), around=x).requires_grad_()
        with _Activations() as moved, torch.enable_grad():
            objective(step, torch.arange(len(x), device=x.device))
        changes = [(a - b).float().square().mean().sqrt() for a, b in zip(moved.inputs, clean.inputs, strict=True)]
        widths = torch.stack(changes).tolist()
        # A model that takes gradients itself would answer otherwise, and one that recomputes its layers would break.
        wide = input_gradient(softened(objective, widths, [1.0]), x)[1]
        narrow = input_gradient(softened(objective, widths, [1e-3]), x)[0]
        agreement = torch.cosine_similarity(narrow.flatten().double(), gradient.flatten().double(), dim=0, eps=1e-100)
        is_same = (wide.loss - plain.loss).abs().max() <= 1e-5 * plain.loss.abs().max()
        return widths if is_same and agreement > 0.8 else []

    return attempt(measure) or []
