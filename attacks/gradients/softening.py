"""Gradients that look past the nearest kink of each activation, while every value stays as it is.

A ReLU that is just off passes no gradient, although a point within the radius could switch it on, so a search stalls
at local optima. Here its derivative is averaged over an interval that shrinks from step to step of a run.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rvbench.attacks.ascent import Objective, input_gradient
from rvbench.attacks.steps import linear_optimum
from rvbench.core.devices import attempt
from rvbench.core.seeds import seeded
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


def _slope(name: str, z: Tensor, width: Tensor, settings: Sequence[Any], named: dict[str, Any]) -> Tensor:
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
    """Softens each activation by the next of `widths` times each row's share, or notes its input if there are none."""

    def __init__(self, widths: Sequence[float] = (), shares: Tensor | None = None) -> None:
        super().__init__()
        self.widths, self.shares = cycle(widths), shares  # each draw of a randomised model starts them again
        self.inputs: list[Tensor] = []

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0].removesuffix("_"), kwargs or {}
        if name in _ACTIVATIONS and args and args[0].requires_grad and torch.is_grad_enabled():
            z, *settings = args
            if self.shares is None:
                self.inputs.append(z.detach().clone())
            elif (width := next(self.widths)) > 1e-20:
                has_rows = z.ndim and len(z) == len(self.shares)
                shares = self.shares.view(-1, *[1] * (z.ndim - 1)) if has_rows else self.shares.median()
                slope = _slope(name, z.detach(), (width * shares).to(z.dtype), settings, kwargs)
                return _WithSlope.apply(z, lambda given: func(given, *settings, **kwargs), slope)
        return func(*args, **kwargs)


def softening(widths: Sequence[float], shares: Tensor) -> AbstractContextManager:
    """Within the block, activations are softened by a share of their widths, which each row has for itself."""
    return _Activations(widths, shares) if widths else nullcontext()


def activation_widths(objective: Objective, x: Tensor, threat: Threat) -> list[float]:
    """How far one full step moves the input of each activation. Empty where softening would not be faithful."""

    def under(mode: AbstractContextManager) -> tuple[Tensor, Tensor]:
        def watched(points: Tensor, rows: Tensor) -> Any:
            with seeded("widths"), mode:
                return objective(points, rows)

        gradient, found = input_gradient(watched, x)
        return gradient, found.loss

    def measure() -> list[float]:
        gradient, plain = under(clean := _Activations())
        if not clean.inputs:
            return []
        step = linear_optimum(threat.norm, x, gradient, threat.eps).requires_grad_()
        with seeded("widths"), _Activations() as moved, torch.enable_grad():
            objective(step, torch.arange(len(x), device=x.device))
        changes = [(a - b).float().square().mean().sqrt() for a, b in zip(moved.inputs, clean.inputs, strict=True)]
        widths = torch.stack(changes).tolist()
        # A model that takes gradients itself would answer otherwise, and one that recomputes its layers would break.
        with seeded("widths"), softening(widths, x.new_ones(len(x))), torch.enable_grad():
            wide = objective(x.clone().requires_grad_(), torch.arange(len(x), device=x.device)).loss
        narrow = under(softening(widths, x.new_full((len(x),), 1e-3)))[0]
        agreement = torch.cosine_similarity(narrow.flatten().double(), gradient.flatten().double(), dim=0, eps=1e-100)
        is_same = (wide - plain).abs().max() <= 1e-5 * plain.abs().max()
        return widths if is_same and agreement > 0.8 else []

    return attempt(measure) or []
