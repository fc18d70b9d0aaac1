"""Work that is recorded once as a CUDA graph."""

import gc
import warnings
from collections.abc import Callable

import torch

Recorder = Callable[[Callable[[], None]], Callable[[], None]]  # from some work to what repeats it


def cuda_graph(work: Callable[[], None]) -> Callable[[], None]:
    """The kernels that `work` launches, which are not run now."""
    graph, mode = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
    stream = torch.cuda.current_stream()
    gc.collect()  # a dead autograd graph would keep its nodes, and with them the streams of an earlier step
    with torch.cuda.graph(graph, stream=None if stream == torch.cuda.default_stream() else stream):
        # torch must refuse a wait before CUDA sees it, since a capture that CUDA aborts leaves torch unusable.
        with warnings.catch_warnings(action="ignore"):  # that the switch is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return graph.replay
