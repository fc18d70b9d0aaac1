"""A training step that is recorded once as a CUDA graph, and then replayed without Python.

A step of a small network is hundreds of kernels that each take less time to run than to launch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from rvbench.core.graphs import Recorder

Logged = dict[str, Tensor]  # scalars by name
Result = TypeVar("Result", bound=Sequence[Tensor])


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be recorded, and nor can a step that has to wait for it."""
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.device(device), torch.cuda.stream(_stream(device, -1)):
            yield
    finally:
        torch.cuda.synchronize(device)


class ReplayedStep:
    """A replay reads and writes the very tensors that were recorded, so rows and rates are copied into them."""

    def __init__(self, step: Callable[[Tensor, Tensor], Logged], rows: Tensor, record: Recorder) -> None:
        self._rows, self._rate = rows.clone(), torch.zeros((), device=rows.device)

        def work() -> None:
            logged = step(self._rows, self._rate)
            self._names, self._values = list(logged), torch.stack([value.float() for value in logged.values()])

        self._replay = record(work)

    def __call__(self, rows: Tensor, rate: float) -> Logged:
        self._rows.copy_(rows)
        self._rate.fill_(rate)
        self._replay()
        return dict(zip(self._names, self._values.clone(), strict=True))


@contextmanager
def recordable(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """The optimiser in the form that reads its rate from a tensor. Checkpoints keep the usual form."""
    before = [dict(group) for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group.update(fused=True, capturable=group["params"][0].is_cuda if group["params"] else True)
    try:
        yield
    finally:
        for group, usual in zip(optimizer.param_groups, before, strict=True):
            group.clear()
            group.update(usual)


def side_by_side(branches: Sequence[Callable[[], Result]], device: torch.device) -> list[Result]:
    """Independent parts of a loss. In a graph each gets a stream, so that their small kernels share the GPU."""
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        return [branch() for branch in branches]
    main, results = torch.cuda.current_stream(), []
    streams = [_stream(device, index) for index in range(len(branches))]
    for stream in streams:
        stream.wait_stream(main)
    try:
        for stream, branch in zip(streams, branches, strict=True):
            with torch.cuda.stream(stream):
                results.append(branch())
    finally:
        for stream in streams:
            main.wait_stream(stream)
    for tensor in (tensor for result in results for tensor in result):
        tensor.record_stream(main)
    return results


@cache
def _stream(device: torch.device, index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
