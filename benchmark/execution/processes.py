"""Workers on this machine.

They are plain subprocesses. A `ProcessPoolExecutor` would run the user's script again in each, fail every job when
one worker dies, and leave workers behind when the driver is killed.
"""

import itertools
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch

from rvbench.core.progress import say
from rvbench.execution.payloads import Payload
from rvbench.execution.pool import RETRIES, OnPass, WorkerError
from rvbench.execution.remote import RemotePool, Request


class Processes(RemotePool):
    """Each thread of an executor attends one worker, which it starts for its first job."""

    def __init__(self, count: int, device: torch.device) -> None:
        super().__init__()
        self.count, self.window = count, 2 * count
        self._gpus = itertools.cycle(_gpus(device))
        self._own = threading.local()
        self._servers = ThreadPoolExecutor(count, initializer=lambda: setattr(self._own, "gpu", next(self._gpus)))
        self._started: list[subprocess.Popen] = []
        threads = torch.get_num_threads()
        if device.type == "cpu" and threads > 1 and count * threads > (os.cpu_count() or 1):
            say(f"Each of the {count} workers computes with {threads} threads. OMP_NUM_THREADS=1 is usually faster.")

    def send(self, request: Request, reused: dict[str, Payload], on_pass: OnPass) -> Future:
        return self._servers.submit(self._serve, (request, reused), on_pass)

    def stop(self) -> None:
        for process in self._started:
            process.kill()
        self._servers.shutdown(cancel_futures=True)
        for process in self._started:
            _reap(process)

    def _serve(self, request: tuple[Request, dict[str, Payload]], on_pass: OnPass) -> Any:
        for _ in range(1 + RETRIES):
            with self._closing:
                if self._closed:
                    return None
                process = self._own_worker()
            try:
                return _exchange(process, request, on_pass)
            except (EOFError, OSError, pickle.UnpicklingError):
                status = _reap(process)
            if not self._closed:
                say(f"A worker died with status {status}.")
        return WorkerError(f"its worker died {1 + RETRIES} times, last with status {status}. Is memory short?")

    def _own_worker(self) -> subprocess.Popen:
        if not hasattr(self._own, "process") or self._own.process.poll() is not None:
            # Threads that spin while they wait would take the cores from the other workers.
            environment = {"OMP_WAIT_POLICY": "PASSIVE"} if self.count > 1 else {}
            environment |= os.environ
            if self._own.gpu is not None:
                environment["CUDA_VISIBLE_DEVICES"] = self._own.gpu
            command = [sys.executable, "-P", "-m", "rvbench.execution.worker"]
            self._own.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
            )
            self._started.append(self._own.process)
        return self._own.process


def _exchange(process: subprocess.Popen, request: object, on_pass: OnPass) -> Any:
    assert process.stdin and process.stdout
    pickle.dump(pickle.dumps(request), process.stdin)  # as bytes, which its listening thread need not open
    process.stdin.flush()
    while True:
        kind, value = pickle.load(process.stdout)
        if kind == "result":
            return value
        (on_pass if kind == "passes" else say)(value)


def _reap(process: subprocess.Popen) -> int:
    process.kill()
    for pipe in filter(None, (process.stdin, process.stdout)):
        with suppress(OSError):
            pipe.close()
    return process.wait()


def _gpus(device: torch.device) -> list[str | None]:
    """The values of CUDA_VISIBLE_DEVICES that workers take in turn."""
    if device.type != "cuda":
        return [None]
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible: list[str | None] = [*(listed.split(",") if listed else map(str, range(torch.cuda.device_count())))]
    return visible if device.index is None else [visible[device.index]]
