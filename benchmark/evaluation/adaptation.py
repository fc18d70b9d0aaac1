"""A model that learns from its inputs has no accuracy of its own: its answers depend on what it was shown before."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from rvbench.core.errors import UserError
from rvbench.core.model import trainable
from rvbench.core.seeds import seeded
from rvbench.core.target import Target
from rvbench.models.state import restored

_CURE = (
    "so its answer on an image would depend on the points that an attack tried before. Switch the adaptation off, or "
    "let each call adapt a copy of the weights, as torch.func.functional_call does."
)
_CHANGES_WEIGHTS = f"The model changes its weights in forward, as in test-time adaptation, {_CURE}"


@torch.no_grad()
def refuse_adaptation(target: Target, x: Tensor) -> None:
    """Weights that are rounded or drawn anew in each pass are no adaptation, and nor is a counter or a cache."""
    model = target.model

    def outputs(points: Tensor) -> Tensor:
        with seeded("adaptation"):
            return torch.column_stack(target.guarded(points)).nan_to_num(0, 0, 0)

    def after(earlier: Tensor) -> Tensor:
        with restored(model), _attributes_restored(model):
            outputs(earlier)
            return outputs(x)

    others = x.flip(0) / 2
    with restored(model), _attributes_restored(model), trainable(model):
        first, weights = outputs(x), _checksums(model.parameters())
        outputs(others)
        if not _same(weights, _checksums(model.parameters())):
            raise UserError(_CHANGES_WEIGHTS)
        if _agree(first, outputs(x)):
            return
        # With a generator of its own, a model also differs after the same images.
        if _agree(usual := after(x), after(x)) and not _agree(usual, after(others)):
            raise UserError(f"The model remembers earlier images in forward, as in test-time adaptation, {_CURE}")


@contextmanager
def unchanged_weights(target: Target) -> Iterator[None]:
    """For a model that adapts only now and then, which a few passes do not show."""
    parameters = [] if target.randomized else list(target.model.parameters())
    before = _checksums(parameters)
    yield
    if not _same(before, _checksums(parameters)):
        raise UserError(_CHANGES_WEIGHTS)


@contextmanager
def _attributes_restored(model: nn.Module) -> Iterator[None]:
    """Numbers, arrays and queues, in which a model may keep its statistics."""
    kinds = (int, float, list, deque, np.ndarray, np.float32, np.float64, type(None))
    held = [(owner, *item) for owner in model.modules() for item in vars(owner).items() if type(item[1]) in kinds]
    for owner, name, value in held:
        vars(owner)[name] = copy.copy(value)
    try:
        yield
    finally:
        for owner, name, value in held:
            vars(owner)[name] = value


def _checksums(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Sums of the bits, which are exact and stay on the device."""
    dense = (tensor.detach() for tensor in tensors if tensor.layout == torch.strided and not tensor.is_quantized)
    bits = (one.contiguous().reshape(-1).view(torch.uint8 if one.element_size() < 4 else torch.int32) for one in dense)
    return [each.sum(dtype=torch.int32) for each in bits]


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


def _agree(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() <= 1e-5 * first.abs().max())
