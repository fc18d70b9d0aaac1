"""Normalisation moved inside a model, so that attacks and radii stay in pixel space."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rvbench.core.errors import Finding, UserError
from rvbench.core.model import Ensemble, Guarded

_TORCHVISION_HEADS = ("fc", "classifier", "head", "heads")
_USUAL = {
    1: [([0.1307], [0.3081]), ([0.286], [0.353])],  # MNIST and Fashion-MNIST
    3: [([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), ([0.4914, 0.4822, 0.4465], [0.2471, 0.2435, 0.2616])],
}


class Adapter(nn.Module):
    """What stands between the images and every route through a model."""

    def through(self, route: Callable[..., Any], x: Tensor, *arguments: Any) -> Any:
        return route(self(x), *arguments)


class Normalize(Adapter):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], reverse_channels: bool = False) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))
        self.channels, self.reverse_channels = max(len(mean), len(std)), reverse_channels

    def forward(self, x: Tensor) -> Tensor:
        if self.channels not in (1, x.shape[1]):  # broadcasting would turn one channel into three, unasked
            raise UserError(
                f"The model's mean and std are for {self.channels} channels, but the images have {x.shape[1]}. Give "
                "images with that many channels, such as grey ones converted to RGB, or correct --mean and --std."
            )
        return (((x.flip(1) if self.reverse_channels else x) - self.mean) / self.std).to(x.dtype)


def user_normalization(mean: Sequence[float] | None, std: Sequence[float] | None) -> Normalize | None:
    if mean is None and std is None:
        return None
    if mean is None or std is None:
        raise UserError("--mean and --std go together. To use only one, add --mean 0 or --std 1.")
    mean, std = (torch.as_tensor(values, dtype=torch.float64).flatten().tolist() for values in (mean, std))
    if not mean or not std or len({len(mean), len(std)} - {1}) > 1:
        raise UserError(f"--mean has {len(mean)} values and --std has {len(std)}. Give one for each channel in both.")
    if not all(map(math.isfinite, [*mean, *std])) or min(std) <= 0:
        raise UserError("--mean must be finite, and --std above 0.")
    if max(*mean, *std) > 2:
        raise UserError("--mean and --std are for images in [0, 1], but these look like 0-255. Divide them by 255.")
    return Normalize(mean, std)


def is_normalized(model: nn.Module) -> bool:
    """Whether its normalisation was stated, by --mean and --std or by a hub."""
    return any(isinstance(module, Normalize) for module in model.modules())


@contextmanager
def watching_for_raw_pixels(model: nn.Module) -> Iterator[list[Finding]]:
    """Fills the list if, within the block, a network that its library normalises for is given images in [0, 1]."""
    findings: list[Finding] = []

    def look(network: nn.Module, arguments: tuple, keywords: dict[str, Any]) -> None:
        x = next((value for value in (*arguments, *keywords.values()) if isinstance(value, Tensor)), None)
        if x is not None and not findings and x.min() >= 0 and x.max() <= 1:
            message = (
                f"This {type(network).__name__} gets pixels in [0, 1], but {_usual_normalization(network)}. Give "
                "the values that it was trained with as --mean and --std, which are 0 and 1 if there were none."
            )
            findings.append(Finding("not_normalized", message))

    with ExitStack() as stack:
        if not is_normalized(model):
            for network in _library_networks(model):
                stack.enter_context(network.register_forward_pre_hook(look, with_kwargs=True))
        yield findings


def usual_normalizations(x: Tensor) -> list[tuple[Sequence[float], Sequence[float]]]:
    """The means and deviations that training scripts use for images like these. The last is for pixels up to 255."""
    own = [[round(value, 3) for value in part.tolist()] for part in torch.std_mean(x, (0, 2, 3))]
    measured = [(own[1], own[0])] if min(own[0]) > 0 else []
    return [*_USUAL.get(x.shape[1], []), *measured, ([0.5], [0.5]), ([0], [0.003922])]


def _library_networks(model: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones, since those within them are given features."""
    if _usual_normalization(model):
        yield model
    else:
        yield from (network for child in model.children() for network in _library_networks(child))


def _usual_normalization(network: nn.Module) -> str | None:
    home, config = type(network).__module__, vars(network).get("pretrained_cfg")
    if home.startswith("timm.") and isinstance(config, dict) and any(config.get("mean", ())):
        return f"timm trains it with mean {config['mean']} and std {config.get('std')}"
    if home.startswith("transformers.") and getattr(network, "main_input_name", "") == "pixel_values":
        return "transformers leaves the normalisation to its image processor"
    if home.startswith("torchvision.models.") and any(hasattr(network, head) for head in _TORCHVISION_HEADS):
        return "torchvision's weights are trained on normalised images"
    return None


def normalized(model: nn.Module, normalize: Adapter) -> nn.Module:
    """The model behind `normalize`, with every part of the model contract that it had."""
    if isinstance(model, Guarded):
        return (NormalizedGuardedEnsemble if isinstance(model, Ensemble) else NormalizedGuarded)(model, normalize)
    return (NormalizedEnsemble if isinstance(model, Ensemble) else Normalized)(model, normalize)


class Normalized(nn.Module):
    model: Any

    def __init__(self, model: nn.Module, normalize: Adapter) -> None:
        nn.Module.__init__(self)
        # The model comes first, because the first tensor decides the type that images are handed over in.
        self.model, self.normalize = model, normalize
        self.randomized = getattr(model, "randomized", False)

    def forward(self, x: Tensor) -> Any:
        return self.normalize.through(self.model, x)

    def __getattr__(self, name: str) -> Any:
        if name not in ("surrogate", "logit_draws"):
            return super().__getattr__(name)
        route = getattr(self.model, name)
        return route and partial(self.normalize.through, route)


class NormalizedEnsemble(Normalized, Ensemble):
    def __init__(self, model: Any, normalize: Adapter) -> None:
        super().__init__(model, normalize)
        self.members = nn.ModuleList(normalized(member, normalize) for member in model.members)
        self.members_classify = model.members_classify

    def member_logits(self, x: Tensor) -> Tensor:
        return self.normalize.through(self.model.member_logits, x)

    def combine(self, member_logits: Tensor) -> Tensor:
        return self.model.combine(member_logits)


class NormalizedGuarded(Normalized, Guarded):
    def guarded(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.normalize.through(self.model.guarded, x)

    def guarded_surrogate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.normalize.through(self.model.guarded_surrogate, x)


class NormalizedGuardedEnsemble(NormalizedGuarded, NormalizedEnsemble):
    pass
