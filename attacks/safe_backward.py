"""A model whose backward pass raises an error, made fit for gradient attacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rvbench.core.devices import is_out_of_memory
from rvbench.core.model import as_logits
from rvbench.core.seeds import seeded
from rvbench.core.target import Ledger, Target


def with_safe_backward(target: Target, x: Tensor) -> Target:
    """The target itself, unless taking a gradient of it raises."""
    if "backward_works" not in target.memo:
        works = False
        with seeded("safe backward"), torch.enable_grad(), missing_derivative_ignored():
            logits = replace(target, ledger=Ledger())(points := x[:2].clone().requires_grad_())
            if logits.requires_grad:
                torch.autograd.grad(logits.sum(), points, allow_unused=True)
            works = True
        target.memo["backward_works"] = works
    return target if target.memo["backward_works"] else replace(target, model=SafeBackward(target.model))


class SafeBackward(nn.Module):
    """Runs the model with its weights unfrozen, which a backward that recomputes its layers may need.

    Where that fails too, the gradient is zero. The weights are frozen again after every pass.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return _Unfrozen.apply(x, self.model) if x.requires_grad and torch.is_grad_enabled() else self.model(x.detach())


class _Unfrozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, model: nn.Module) -> Tensor:
        ctx.model, ctx.x, ctx.logits = model, x.detach().requires_grad_(), None
        with _unfrozen(model), torch.enable_grad(), missing_derivative_ignored():
            ctx.logits = as_logits(model(ctx.x.clone()), len(x))
        return as_logits(model(x.detach().clone()), len(x)) if ctx.logits is None else ctx.logits.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if ctx.logits is not None:
            with _unfrozen(ctx.model), missing_derivative_ignored():
                return torch.autograd.grad(ctx.logits, ctx.x, gradient, retain_graph=True)[0], None
        return torch.zeros_like(ctx.x), None


@contextmanager
def missing_derivative_ignored() -> Iterator[None]:
    """End the block quietly if it fails. A backward that a user wrote can raise anything."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise


@contextmanager
def _unfrozen(model: nn.Module) -> Iterator[None]:
    weights = [weight for weight in model.parameters() if weight.is_floating_point() and not weight.requires_grad]
    for weight in weights:
        weight.requires_grad_(True)
    try:
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(False)
