"""Workers on a Ray cluster. Ray places the jobs, assigns the GPUs and repeats a job whose worker died."""

import logging
import socket
import sys
from concurrent.futures import Future
from typing import Any

import torch

from rvbench.core.errors import UserError
from rvbench.core.progress import say
from rvbench.execution.payloads import Payload
from rvbench.execution.pool import RETRIES, OnPass
from rvbench.execution.remote import RemotePool, Request, run_request

try:
    import ray
except ImportError:
    raise UserError("--ray-address needs Ray. Install rvbench with its `ray` extra.") from None


def rvbench_job(request: Request, **reused: Payload) -> Any:
    stderr = sys.stderr  # Ray shows it on the driver
    return run_request(request, reused, lambda passes: None, lambda line: print(line, file=stderr, flush=True))


class Cluster(RemotePool):
    def __init__(self, address: str, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise UserError(f"Ray cannot assign the device {device.type}. Use --device cpu or cuda.")
        self._connected_here = not ray.is_initialized()
        if self._connected_here:
            _connect(address)
        super().__init__()
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cores, on_gpu = [int(node.get("CPU", 0)) for node in nodes], device.type == "cuda"
        if on_gpu != any(node.get("GPU") for node in nodes):
            say(
                "The cluster has no GPU yet, so jobs wait for one. --device cpu uses its cores."
                if on_gpu
                else "Jobs run on the CPU, as this command does. To use the cluster's GPUs, start it on a GPU node."
            )
        reserved = 1 if on_gpu else max(1, min(torch.get_num_threads(), max(cores)))
        # Ray starts a new worker for each GPU job. One that was kept would stay on its first GPU.
        self._task = ray.remote(num_cpus=reserved, num_gpus=int(on_gpu), max_retries=RETRIES)(rvbench_job)
        self.window = max(64, 2 * sum(cores))
        self._stored: dict[str, Any] = {}
        self._unfinished: set[Any] = set()

    def send(self, request: Request, reused: dict[str, Payload], on_pass: OnPass) -> Future:
        for payload in reused.values():
            if payload.key not in self._stored:
                self._stored[payload.key] = ray.put(payload)
        task = self._task.remote(request, **{name: self._stored[payload.key] for name, payload in reused.items()})
        self._unfinished.add(task)
        future = task.future()
        future.add_done_callback(lambda _: self._unfinished.discard(task))
        return future

    def stop(self) -> None:
        for task in list(self._unfinished):
            ray.cancel(task, force=True)
        if self._connected_here:
            ray.shutdown()


def _connect(address: str) -> None:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        if address != "auto":  # Ray would go on trying a wrong address for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        raise UserError(
            f"Cannot reach a Ray cluster at {address!r} ({error}). Start one with `ray start --head`, and give the "
            "HOST:PORT that it prints, or `auto` on one of its nodes."
        ) from None
