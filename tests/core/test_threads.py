"""Threads that spin between operations make a command several times slower on a busy machine."""

import os
import sys
import time

import pytest
import torch

import rvbench
from helpers import linear_problem

CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
CHOSEN = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()


@pytest.fixture
def all_threads():
    torch.set_num_threads(CORES)
    yield
    torch.set_num_threads(1)


def seconds_spun():
    """The processor time that other threads take during some pauses between operations."""
    before = time.process_time() - time.thread_time()
    for _ in range(40):
        torch.ones(2**16)
        time.sleep(0.005)
    return time.process_time() - time.thread_time() - before


@pytest.mark.skipif(CORES < 2 or bool(CHOSEN), reason="needs two cores under Linux, and OpenMP's own way of waiting")
def test_threads_sleep_during_a_call_unless_the_user_has_chosen_how_they_wait(all_threads, monkeypatch):
    linear, x, y = linear_problem(2, n=8)

    def spun_in_a_call():
        seen = []

        def model(x):
            if not seen:
                seen.append((seconds_spun(), torch.get_num_threads()))
            return linear(x)

        assert torch.equal(rvbench.evaluate(model, (x, y), "fgsm", 0.02).robust, linear.exactly_robust(x, y, 0.02))
        ((seconds, threads),) = seen
        assert threads == torch.get_num_threads() == CORES
        return seconds

    asleep, afterwards = spun_in_a_call(), seconds_spun()
    monkeypatch.setenv("GOMP_SPINCOUNT", "300000")
    assert 3 * asleep < min(afterwards, spun_in_a_call())
