"""Keeps torch's threads from spinning on a machine whose other programs need the cores.

After each operation, GNU OpenMP's threads spin for milliseconds, and keep the thread that they wait for off its core.
The variables that shorten the spin are read only as torch is imported, which a Python caller has usually done already.
But libgomp also hardly spins while it has more threads than there are CPUs (see GOMP_SPINCOUNT in its manual), so a
few sleeping teams have the same effect. The number of threads at work stays, and so does every result.
"""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import torch

_WAYS_OF_WAITING = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}
_MOST_TEAMS = 8  # a process that needs more leaves most of the cores to others anyway
_GRAIN = 2**15  # torch shares out only a larger operation


@contextmanager
def without_spinning() -> Iterator[None]:
    """For the block, unless the user has chosen how threads wait."""
    with ExitStack() as stack:
        for _ in range(_sleeping_teams()):
            stack.enter_context(ThreadPoolExecutor(1)).submit(_start_team).result()  # a team ends with its thread
        yield


def _sleeping_teams() -> int:
    others = torch.get_num_threads() - 1  # the threads that libgomp adds for each team
    if sys.platform != "linux" or not others or _WAYS_OF_WAITING & os.environ.keys():
        return 0
    needed = (len(os.sched_getaffinity(0)) - 1) // others
    return needed if needed <= _MOST_TEAMS else 0


def _start_team() -> None:
    torch.ones(2 * _GRAIN, device="cpu")
