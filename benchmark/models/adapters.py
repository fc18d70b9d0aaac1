"""Ways of calling a model that does not run on (N, C, H, W) with gradients off."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rvbench.core.errors import UserError
from rvbench.core.model import trainable
from rvbench.models.normalization import Adapter, Normalized, normalized


class ChannelsLast(Adapter):
    takes = "its channels last, as (N, H, W, C)"
    code = "x.permute(0, 2, 3, 1)"

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).contiguous()


class WithoutChannels(Adapter):
    takes = "three axes, without the axis of channels in (N, 1, H, W)"
    code = "x.squeeze(1)"

    def forward(self, x: Tensor) -> Tensor:
        return x.squeeze(1)


class Flat(Adapter):
    takes = "one row of values for each image"
    code = "x.flatten(1)"

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(1)


Layout = ChannelsLast | WithoutChannels | Flat


def layouts(channels: int) -> list[Layout]:
    """Several channels could be flattened in two orders, so that is left to the model."""
    return [WithoutChannels(), ChannelsLast(), Flat()] if channels == 1 else [ChannelsLast()]


class WithGradients(Adapter):
    """For a model that takes a gradient in `forward`, as one that purifies its input does."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def through(self, route: Callable[..., Any], x: Tensor, *arguments: Any) -> Any:
        is_wanted = torch.is_grad_enabled() and x.requires_grad
        with torch.enable_grad(), trainable(self.model):
            output = route(x if is_wanted else x.detach().requires_grad_(), *arguments)
        return output if is_wanted else tree_map_only(Tensor, Tensor.detach, output)


class FromLabels(Adapter):
    """For a model that returns a label for each image. The scores are 1 for that class, and -1 for the others."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes

    def through(self, route: Callable[..., Any], x: Tensor, *arguments: Any) -> Any:
        output = route(x, *arguments)
        labels = torch.as_tensor(output, device=x.device)
        if labels.is_floating_point() or labels.numel() != len(x):
            return output
        if labels.min() < 0 or labels.max() >= self.classes:
            raise UserError(
                f"The model returned labels from {labels.min()} to {labels.max()}, but only {self.classes} classes are "
                "known. Count from 0, and give --classes FILE with a name for each."
            )
        return 2.0 * nn.functional.one_hot(labels.reshape(-1).long(), self.classes) - 1


def adapted(model: nn.Module, adapter: Adapter) -> nn.Module:
    """Inside any normalisation, which is for (N, C, H, W)."""
    if isinstance(model, Normalized):
        return normalized(adapted(model.model, adapter), model.normalize)
    return normalized(model, adapter)
