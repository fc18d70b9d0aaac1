"""A model whose backward pass raises an error, made fit for gradient attacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rvbench.core.devices import attempt
from rvbench.core.model import as_logits
from rvbench.core.seeds import seeded
from rvbench.core.target import Ledger, Target

_ignored: ContextVar[bool] = ContextVar("gradient errors are ignored", default=False)


@contextmanager
def gradient_errors(*, ignored: bool) -> Iterator[None]:
    """Say whether a failed gradient counts as zero in the block. Outside any such block, its error is raised.

    It may be ignored only where the inspection met one and warned of it. Any other failure, such as that of a large
    batch, would pass for robustness.
    """
    token = _ignored.set(ignored)
    try:
        yield
    finally:
        _ignored.reset(token)


def gradient_errors_are_ignored() -> bool:
    return _ignored.get()


def with_safe_backward(target: Target, x: Tensor) -> Target:
    """The target itself, unless its gradient failed in the inspection."""
    if not target.gradient_fails:
        return target
    unfrozen = replace(target, model=Unfrozen(target.model))

    def gradient() -> Tensor:
        points = x[:2].clone().requires_grad_()
        with seeded("safe backward"), torch.enable_grad():
            return torch.autograd.grad(replace(unfrozen, ledger=Ledger())(points).sum(), points)[0]

    if "unfreezing_helps" not in target.memo:
        target.memo["unfreezing_helps"] = attempt(gradient) is not None
    return unfrozen if target.memo["unfreezing_helps"] else replace(target, model=_Flat(target.model))


class _Flat(nn.Module):
    """The model with a gradient of zero."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return as_logits(self.model(x.detach()), len(x)) + 0 * x.flatten(1)[:, :1]


class Unfrozen(nn.Module):
    """Runs the model with its weights unfrozen, which a backward that recomputes its layers may need.

    The weights are frozen again after every pass.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return _Pass.apply(x, self.model) if x.requires_grad and torch.is_grad_enabled() else self.model(x.detach())


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, model: nn.Module) -> Tensor:
        ctx.model, ctx.x = model, x.detach().requires_grad_()
        with _unfrozen(model), torch.enable_grad():
            ctx.logits = as_logits(model(ctx.x.clone()), len(x))
        return ctx.logits.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if not ctx.logits.requires_grad:
            return torch.zeros_like(ctx.x), None
        with _unfrozen(ctx.model):
            return torch.autograd.grad(ctx.logits, ctx.x, gradient, retain_graph=True, materialize_grads=True)[0], None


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
