"""Repeatable randomness that leaves the caller's generators alone."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from rvbench.core.keys import digest


@contextmanager
def seeded(*key: Any) -> Iterator[None]:
    """Seed the global generators from `key` for the block. A user's model may draw from any of them."""
    seed = int(digest(*key)[:15], 16)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    on_cuda = torch.cuda.is_initialized()
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if on_cuda else [], device_type="cuda"):
        mps_state = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None
        torch.default_generator.manual_seed(seed)
        if on_cuda:
            torch.cuda.manual_seed_all(seed)
        if mps_state is not None:
            torch.mps.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            if mps_state is not None:
                torch.mps.set_rng_state(mps_state)


def draw_seed() -> int:
    """A seed for a library that wants one of its own, taken from the current stream."""
    return int(torch.randint(2**31 - 1, ()))
