"""The CPU time of rvbench.perturb as a share of that of torchattacks' PGD, with the same 10 steps on one thread.

python measurements/perturb.py
"""

import statistics
import time
from collections.abc import Callable

import torch
import torchattacks

import rvbench
from rvbench.defenses.networks import network
from rvbench.defenses.networks.layers import Task

CASES = [("resnet_mini", 8, 60), ("resnet8", 128, 10), ("vit_tiny", 64, 10)]  # network, images and rounds


def seconds(call: Callable[[], object]) -> float:
    started = time.process_time()
    call()
    return time.process_time() - started


def compare(arch: str, images: int, rounds: int) -> str:
    model, x, y = network(arch, Task(3, 32, 32, 10)), torch.rand(images, 3, 32, 32), torch.arange(images) % 10
    library = torchattacks.PGD(model, eps=8 / 255, alpha=2 / 255, steps=10)
    calls: list[Callable[[], object]] = [lambda: rvbench.perturb(model, x, y, eps=8 / 255), lambda: library(x, y)]
    pairs = [[seconds(call) for call in calls] for _ in range(1 + rounds)][1:]  # in turns, after one to warm up
    low, median, high = statistics.quantiles([ours / theirs for ours, theirs in pairs])
    ours = statistics.median(pair[0] for pair in pairs)
    return f"{arch}, {images} images: {ours:.3f} s a call, a ratio of {median:.2f} (quartiles {low:.2f} and {high:.2f})"


if __name__ == "__main__":
    torch.set_num_threads(1)
    for case in CASES:
        print(compare(*case), flush=True)
