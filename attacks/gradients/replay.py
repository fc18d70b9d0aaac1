"""A gradient that is recorded once as a CUDA graph, and then replayed without Python."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rvbench.core.devices import attempt
from rvbench.core.graphs import Recorder
from rvbench.core.target import Ledger

Work = Callable[..., Sequence[Tensor]]

_WARM_UP = 2  # calls with one shape before it is recorded
_AGREEMENT = 0.99


class Replayed:
    """Calls `work` as usual until a shape keeps coming. A recording is used only if it gives the usual results.

    A model that chooses its path in Python cannot do so without waiting for the device, which fails the recording.
    """

    def __init__(self, work: Work, ledger: Ledger, record: Recorder) -> None:
        self.work, self.ledger, self.record = work, ledger, record
        self.shape, self.calls, self.is_checked, self.is_refused = torch.Size(), 0, False, False
        self.replay: Callable[[], None] | None = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self.replay and inputs[0].shape == self.shape:
            if self.is_checked:
                return self._replayed(self.replay, inputs)
            usual = self.work(*inputs)
            self.is_checked = all(map(_agree, usual, self._replayed(self.replay, inputs)))
            if not self.is_checked:
                self.replay, self.is_refused = None, True
            return usual
        if not self.replay and not self.is_refused:
            self.calls, self.shape = self.calls + 1 if inputs[0].shape == self.shape else 1, inputs[0].shape
            if self.calls > _WARM_UP:
                self._record(inputs)
        return self.work(*inputs)

    def _record(self, inputs: Sequence[Tensor]) -> None:
        """The ledger is kept in Python, so what a recording would enter there is noted for each replay instead."""
        ledger = self.ledger
        before = ledger.forward, ledger.backward, ledger.non_finite, ledger.on_pass
        self.inputs, ledger.on_pass = [each.clone() for each in inputs], None

        def work() -> None:
            kept = ledger.forward, ledger.backward, ledger.non_finite
            ledger.forward, ledger.backward, ledger.non_finite = 0, 0, False
            self.outputs = self.work(*self.inputs)
            self.cost = ledger.forward, ledger.backward, ledger.non_finite
            ledger.forward, ledger.backward, ledger.non_finite = kept

        try:
            self.replay = attempt(lambda: self.record(work))
        finally:
            ledger.forward, ledger.backward, ledger.non_finite, ledger.on_pass = before
        self.is_refused = self.replay is None

    def _replayed(self, replay: Callable[[], None], inputs: Sequence[Tensor]) -> list[Tensor]:
        for recorded, given in zip(self.inputs, inputs, strict=True):
            recorded.copy_(given)
        replay()
        self.ledger.enter(*self.cost)
        return [each.clone() for each in self.outputs]


def _agree(usual: Tensor, replayed: Tensor) -> bool:
    """Some kernels sum in no fixed order, so the two need not be equal."""
    return bool((usual - replayed).float().norm() <= (1 - _AGREEMENT) * torch.linalg.vector_norm(usual.float()))
