"""Adversarial weight perturbation (Wu, Xia and Wang, NeurIPS 2020)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import functional_call

Criterion = Callable[[Tensor], Tensor]  # logits to a loss


def weight_perturbation(model: nn.Module, x: Tensor, criterion: Criterion, gamma: float) -> dict[str, Tensor]:
    """For each weight matrix or kernel, a step up the loss whose length is `gamma` times the tensor's own."""
    weights = {name: w for name, w in model.named_parameters() if name.endswith("weight") and w.ndim > 1}
    spare_statistics = {name: buffer.clone() for name, buffer in model.named_buffers()}
    gradients = torch.autograd.grad(criterion(functional_call(model, spare_statistics, x)), list(weights.values()))
    return {
        name: gradient * (gamma * w.detach().norm() / (gradient.norm() + 1e-20))
        for (name, w), gradient in zip(weights.items(), gradients, strict=True)
    }


def perturbed_loss(model: nn.Module, x: Tensor, criterion: Criterion, gamma: float) -> Tensor:
    """The loss at the perturbed weights. Its gradient reaches the real ones, which are never moved to get it."""
    steps = weight_perturbation(model, x, criterion, gamma) if gamma else {}
    perturbed = {name: w + steps[name] for name, w in model.named_parameters() if name in steps}
    return criterion(functional_call(model, perturbed, x))
