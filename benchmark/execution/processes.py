"""Workers on this machine. Each is a loky executor of its own, so that a death fails one job and no other."""

import itertools
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing import Pipe
from typing import Any

import torch
from loky import BrokenProcessPool, ProcessPoolExecutor

from rvbench.core.progress import say
from rvbench.execution import lifeline
from rvbench.execution.payloads import Payload
from rvbench.execution.pool import RETRIES, WorkerError
from rvbench.execution.remote import RemotePool, Request, run_request


class Processes(RemotePool):
    """Each attending thread has one worker, which it starts for its first job."""

    def __init__(self, count: int, device: torch.device, import_path: list[str]) -> None:
        super().__init__(attendants=count, window=2 * count)
        self._import_path, self._gpus, self._own = import_path, itertools.cycle(_gpus(device)), threading.local()
        self._lifeline, self._held_end = Pipe(duplex=False)
        self._started: list[ProcessPoolExecutor] = []
        self._starting, self._is_closed = threading.Lock(), False
        # A user's random.py must not replace Python's. Threads that spin would take the cores from the other workers.
        self._environment = {"PYTHONSAFEPATH": "1", "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
        self._environment |= {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE")} if count > 1 else {}
        threads = torch.get_num_threads()
        if device.type == "cpu" and threads > 1 and count * threads > (os.cpu_count() or 1):
            say(f"Each of the {count} workers computes with {threads} threads. OMP_NUM_THREADS=1 is usually faster.")

    def send(self, request: Request, reused: dict[str, Payload]) -> Callable[[], Any]:
        return partial(self._serve, partial(_run_here, list(sys.path), request, reused))

    def stop(self) -> None:
        with self._starting:
            self._is_closed = True
        for worker in self._started:
            worker.shutdown(kill_workers=True)
        self._held_end.close()

    def _serve(self, call: Callable[[], Any]) -> Any:
        for _ in range(1 + RETRIES):
            try:
                with self._starting:
                    future = None if self._is_closed else self._own_worker().submit(call)
                return future.result() if future else WorkerError("the command has ended.")
            except BrokenProcessPool:
                self._own.worker = None
                say("A worker died.")
        return WorkerError(f"its worker died {1 + RETRIES} times. Is memory short?")

    def _own_worker(self) -> ProcessPoolExecutor:
        if not hasattr(self._own, "gpu"):
            self._own.gpu, self._own.worker = next(self._gpus), None
        if self._own.worker is None:
            held = self._lifeline, self._import_path
            environment = self._environment | self._own.gpu
            self._own.worker = ProcessPoolExecutor(1, initializer=lifeline.hold, initargs=held, env=environment)
            self._started.append(self._own.worker)
        return self._own.worker


def _run_here(import_path: list[str], request: Request, reused: dict[str, Payload]) -> Any:
    """Only now do the folders of the user's models come first, as in the driver, where torch was imported before."""
    sys.path[:] = import_path
    return run_request(request, reused)


def _gpus(device: torch.device) -> list[dict[str, str]]:
    """The environments that workers take in turn."""
    if device.type != "cuda":
        return [{}]
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = listed.split(",") if listed else list(map(str, range(torch.cuda.device_count())))
    return [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in (visible if device.index is None else [visible[device.index]])]
