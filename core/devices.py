"""Which device to use, and what it is good at."""

import ctypes
import platform
from collections.abc import Callable
from typing import TypeVar

import torch

from rvbench.core.errors import UserError

Result = TypeVar("Result")

# Only CUDA's allocator has an exception of its own. cuDNN finds no engine when it can get no workspace for any.
_NO_MEMORY = (
    *("out of memory", "can't allocate memory", "not enough memory", "invalid buffer size"),
    *("_alloc_failed", "_allocation_failed", "unable to find an engine"),
)


def pick_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"The device {str(name)!r} is not available ({reason}). Use --device auto or cpu.") from None


def has_fast_bfloat16(device: torch.device) -> bool:
    """Decided by the hardware's features, never by a timing, so that a machine always makes the same choice."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def has_tf32(device: torch.device) -> bool:
    """Tensor cores that multiply float32 with a mantissa of 10 bits came together with those for bfloat16."""
    return device.type == "cuda" and has_fast_bfloat16(device)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in _NO_MEMORY)
    )


def attempt(work: Callable[[], Result]) -> Result | None:
    """Try an optional way of running a model, and return None if it does not work."""
    try:
        return work()
    except Exception as error:  # a user's model may refuse to be copied, rely on a layout, or lack a derivative
        if is_out_of_memory(error):
            raise
        return None


def keep_freed_memory() -> None:
    """Stop glibc handing freed tensors back to the kernel, only to fault them in again on the next pass.

    It affects the whole process, so only processes that rvbench owns call it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 1 << 28)


def gibibytes(device: torch.device) -> int:
    """A GPU's memory, rounded down to a power of two. It is 4 where the GPU is another machine's."""
    if not torch.cuda.is_available():
        return 4
    total = torch.cuda.get_device_properties(device).total_memory
    return 1 << max(0, round(total / 2**30).bit_length() - 1)
