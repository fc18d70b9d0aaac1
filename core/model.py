"""The model contract: a module that maps float NCHW images in [0, 1] to logits.

A model may add any of these, and attacks will use them:

- `randomized = True`: it draws random numbers in evaluation mode (found anyway, but then with a warning);
- `surrogate(x)`: differentiable logits that stand in for a decision rule without useful gradients;
- `logit_draws(x, draws)`: logits (draws, B, K) of a randomised model, where sharing work between draws is cheaper.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rvbench.core.errors import UserError


class Ensemble(nn.Module):
    """Members that vote by their mean probability. Subclasses may override `combine` with another rule."""

    members_classify = True  # false where a member's outputs are not class logits

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def member_logits(self, x: Tensor) -> Tensor:
        """Shape (M, B, K)."""
        return torch.stack([member(x) for member in self.members])

    def combine(self, member_logits: Tensor) -> Tensor:
        return log_mean_probability(member_logits)

    def forward(self, x: Tensor) -> Tensor:
        return self.combine(self.member_logits(x))


class Guarded(nn.Module):
    """A classifier behind a detector. Subclasses supply `guarded`. Calling it gives the logits alone."""

    def guarded(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (B, K) and alarm (B,). An input is rejected when its alarm is above 0."""
        raise NotImplementedError

    def guarded_surrogate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The same with an alarm that has a gradient, on a scale of about 1, for attacks to search on."""
        return self.guarded(x)

    def forward(self, x: Tensor) -> Tensor:
        is_inherited = getattr(super().forward, "__func__", None) is not nn.Module.forward  # from a second base class
        return super().forward(x) if is_inherited else self.guarded(x)[0]


def log_mean_probability(member_logits: Tensor) -> Tensor:
    if member_logits.ndim < 3 or member_logits.shape[-1] < 2:
        raise UserError("Each member of an ensemble must return a logit for each class, also where there are only 2.")
    return member_logits.float().log_softmax(-1).logsumexp(0) - math.log(len(member_logits))


def are_alike(first: Tensor, second: Tensor, share: float) -> bool:
    """Scores (B, K) that agree to a share of the two highest. A class masked at -1e9 must not set that scale."""
    size = first.topk(min(2, first.shape[-1])).values.abs().nan_to_num(0.0, 0.0, 0.0).max().item()
    return torch.allclose(second, first, rtol=share, atol=share * size, equal_nan=True)


def are_same_answers(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor], share: float) -> bool:
    """Of logits and a detector's alarm, each on its own scale."""
    return are_alike(first[0], second[0], share) and are_alike(first[1][:, None], second[1][:, None], share)


def as_logits(output: Any, batch: int) -> Tensor:
    """The (B, K) scores inside whatever a model returns, in float32 unless they are float64.

    A single logit z becomes the two logits (0, z).
    """
    if isinstance(output, Mapping):
        output = next(iter(output.values())) if len(output) == 1 else output.get("logits", output)
    elif hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, tuple | list):
        output = _only_scores(output, batch)
    if not isinstance(output, Tensor):
        raise UserError(
            f"The model returned a {type(output).__name__} without logits. Return them as a tensor, in a dict with "
            "the key 'logits', or as the attribute .logits of an object. If it has only labels, use --attack rays."
        )
    if output.is_floating_point() and output.shape in ((batch,), (batch, 1), () if batch == 1 else None):
        output = nn.functional.pad(output.reshape(batch, 1), (1, 0))
    if batch == 1 and output.ndim == 1:  # the model ends in squeeze()
        output = output[None]
    if output.ndim != 2 or len(output) != batch or output.shape[1] < 2:
        raise UserError(
            f"The model returned shape {tuple(output.shape)} of {output.dtype} for {batch} images. Return logits of "
            f"shape ({batch}, classes), or for 2 classes one logit or probability for each image."
            + " If it has only labels, use --attack rays."
            * (not output.is_floating_point())
        )
    # A copy, since a model may write each result into the same tensor.
    return output.to(torch.float64 if output.dtype == torch.float64 else torch.float32, copy=True)


def unmasked(logits: Tensor) -> Tensor:
    """Each -inf as a number so far below its row that no softmax sees it. A row of nothing else stays non-finite."""
    absent = logits.isneginf()
    lowest = logits.detach().masked_fill(absent, torch.inf).amin(-1, keepdim=True)
    return torch.where(absent, lowest - lowest.abs() - 1000, logits)


def _only_scores(outputs: tuple | list, batch: int) -> Any:
    tensors = [item for item in outputs if isinstance(item, Tensor)]
    matrices = [item for item in tensors if item.ndim == 2 and len(item) == batch]
    return matrices[0] if matrices else next((item for item in tensors if item.numel() == batch), outputs)


def input_dtype(model: nn.Module) -> torch.dtype:
    tensors = (*model.parameters(), *model.buffers())
    return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Evaluation mode for the block; afterwards each submodule is back in the mode it had."""
    modes = {module: module.training for module in model.modules() if hasattr(module, "training")}  # not if frozen
    if not any(modes.values()):
        yield
        return
    model.eval()
    try:
        yield
    finally:
        model.train(modes.get(model, False))
        for module, training in modes.items():
            module.training = training


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """No weight gradients for the block."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


@contextmanager
def trainable(model: nn.Module) -> Iterator[None]:
    """Frozen weights would make an optimiser's step fail, or quietly do nothing."""
    thawed = [one for one in model.parameters() if one.is_floating_point() and not one.requires_grad]
    for parameter in thawed:
        parameter.requires_grad = True
    try:
        yield
    finally:
        for parameter in thawed:
            parameter.requires_grad = False
