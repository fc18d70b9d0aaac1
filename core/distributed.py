"""One training shared by the processes that `torchrun` starts. In a single process every function here is idle."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from rvbench.core.errors import UserError

Value = TypeVar("Value")

_sharing = False


def processes() -> int:
    return distributed.get_world_size() if _sharing else 1


def rank() -> int:
    return distributed.get_rank() if _sharing else 0


@contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Under `torchrun`, work with the other processes for the block. Yields this process's own device."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ["WORLD_SIZE"]) == 1:
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if device.index >= torch.cuda.device_count():
            raise UserError(f"This machine has {torch.cuda.device_count()} GPU(s). Lower --nproc-per-node to that.")
        torch.cuda.set_device(device)
    elif device.type != "cpu":
        raise UserError(f"torchrun cannot share a training on {device.type}. Use --device cpu or cuda.")
    is_ours = not distributed.is_initialized()
    if is_ours:
        # The others wait while the first process reads data, scores the result or waits for a lock.
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=1))
    with _switched(True):
        yield device
    if is_ours:  # not after an error, when the others may never arrive; torchrun ends them
        distributed.destroy_process_group()


@contextmanager
def alone() -> Iterator[None]:
    """For work in which the other processes take no part."""
    with _switched(False):
        yield


@contextmanager
def _switched(sharing: bool) -> Iterator[None]:
    global _sharing
    before, _sharing = _sharing, sharing
    try:
        yield
    finally:
        _sharing = before


def from_first(value: Value) -> Value:
    """The first process's value, in all of them."""
    box = [value]
    if _sharing:
        distributed.broadcast_object_list(box)
    return box[0]


def averaged(value: Tensor) -> Tensor:
    """The mean over processes, with a gradient."""
    return _Sum.apply(value) / processes() if _sharing else value


def gathered(part: Tensor, dim: int = 0) -> Tensor:
    """All processes' parts of a batch, joined along `dim`, for a loss that compares images.

    Each process then computes the whole loss, and a part receives the sum of their gradients. The mean that DDP
    takes over processes undoes that factor.
    """
    return _Gather.apply(part, dim) if _sharing else part


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        total = value.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Sum.apply(gradient)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, dim: int) -> Tensor:
        ctx.dim, part = dim, part.contiguous()
        parts = [torch.empty_like(part) for _ in range(processes())]
        distributed.all_gather(parts, part)
        return torch.cat(parts, dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient).chunk(processes(), ctx.dim)[rank()], None
