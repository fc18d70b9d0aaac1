"""torch's global switches for how float32 is multiplied, and for which kernels cuDNN may use."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch


def true_float32(device: torch.device) -> AbstractContextManager[None]:
    """No TF32 and no autocast of the caller's: either can move a point across the boundary."""
    return _float32(device, tf32=False)


def tensor_float32(device: torch.device) -> AbstractContextManager[None]:
    """TF32 on a GPU that has it, which is several times faster and rounds each factor to about 3 digits."""
    return _float32(device, tf32=True)


@contextmanager
def cudnn_planning(*, for_fixed_shapes: bool) -> Iterator[None]:
    """cuDNN's timed choice of convolutions, and its attention, take up to a second for each new batch size."""
    cudnn, cuda = torch.backends.cudnn, torch.backends.cuda
    benchmark, attention = cudnn.benchmark, cuda.cudnn_sdp_enabled()
    cudnn.benchmark = for_fixed_shapes
    cuda.enable_cudnn_sdp(attention and for_fixed_shapes)
    try:
        yield
    finally:
        cudnn.benchmark = benchmark
        cuda.enable_cudnn_sdp(attention)


@contextmanager
def _float32(device: torch.device, *, tf32: bool) -> Iterator[None]:
    """torch has an old and a new set of switches, and raises when code reads an old one that disagrees with the new."""
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    switches = backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv, onednn.rnn
    before = [switch.fp32_precision for switch in switches]
    old_cudnn, old_matmul = True, "highest"  # as they are for a caller who uses the new switches alone
    with suppress(RuntimeError):
        old_cudnn = cudnn.allow_tf32
    with suppress(RuntimeError):
        old_matmul = torch.get_float32_matmul_precision()

    def set_all(allow_tf32: bool, matmul: str, precisions: list[str]) -> None:
        cudnn.allow_tf32 = allow_tf32
        torch.set_float32_matmul_precision(matmul)
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = precision

    set_all(tf32, "high" if tf32 else "highest", ["tf32" if tf32 else "ieee"] * 3 + ["ieee"] * 3)
    try:
        with torch.autocast(device.type, enabled=False), cudnn_planning(for_fixed_shapes=False):
            yield
    finally:
        set_all(old_cudnn, old_matmul, before)
