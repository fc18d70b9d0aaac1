"""Which device to use, and what it is good at."""

import ctypes
import platform

import torch

from rvbench.core.errors import UserError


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


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA has an exception of its own; each other allocator words a RuntimeError in its own way.
    phrases = "out of memory", "can't allocate memory", "not enough memory", "invalid buffer size", "_alloc_failed"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in phrases)
    )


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
