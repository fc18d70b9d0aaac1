"""An exponential moving average of weights (Izmailov et al., 2018; Gowal et al., 2020)."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class WeightAverage:
    """Of a module's weights and statistics. With a decay of 0 it holds nothing, and the module is its own average."""

    def __init__(self, module: nn.Module, decay: float, saved: list[Tensor] | None = None) -> None:
        tensors = (*module.parameters(), *module.buffers()) if decay else ()
        self._live, self._decay = [tensor for tensor in tensors if tensor.is_floating_point()], decay
        pairs = zip(saved or self._live, self._live, strict=True)
        self.tensors = [start.detach().to(live.device, copy=True) for start, live in pairs]

    @torch.no_grad()
    def update(self, steps: int) -> None:
        """After `steps` steps. The decay starts low, or a short training would stay near its initial weights."""
        if self.tensors:
            torch._foreach_lerp_(self.tensors, self._live, 1 - min(self._decay, steps / (steps + 9)))

    @torch.no_grad()
    def swap(self) -> None:
        """In place, since a recorded step holds on to the module's tensors."""
        for average, live in zip(self.tensors, self._live, strict=True):
            held = live.clone()
            live.copy_(average)
            average.copy_(held)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        self.swap()
        try:
            yield
        finally:
            self.swap()
