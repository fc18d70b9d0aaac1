"""Workers on a Ray cluster. Ray places the jobs, assigns the GPUs and repeats a job whose worker died."""

import logging
import shutil
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from rvbench.core.errors import UserError
from rvbench.core.progress import say
from rvbench.execution.payloads import Payload, users_modules
from rvbench.execution.pool import RETRIES
from rvbench.execution.remote import RemotePool, Request, run_request

try:
    import ray
except ImportError:
    raise UserError("--ray-address needs Ray. Install rvbench with its `ray` extra.") from None


def rvbench_job(request: Request, **reused: Payload) -> Any:
    return run_request(request, reused)


class Cluster(RemotePool):
    def __init__(self, address: str, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise UserError(f"Ray cannot assign the device {device.type}. Use --device cpu or cuda.")
        self._connected_here = not ray.is_initialized()
        if self._connected_here:
            _connect(address)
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
        super().__init__(attendants=max(64, 2 * sum(cores)), window=max(64, 2 * sum(cores)))
        self._stored: dict[str, Any] = {}
        self._unfinished: set[Any] = set()

    def send(self, request: Request, reused: dict[str, Payload]) -> Callable[[], Any]:
        for payload in reused.values():
            if payload.key not in self._stored:
                self._stored[payload.key] = ray.put(payload)
        task = self._task.remote(request, **{name: self._stored[payload.key] for name, payload in reused.items()})
        self._unfinished.add(task)
        return partial(self._receive, task)

    def stop(self) -> None:
        for task in list(self._unfinished):
            ray.cancel(task, force=True)

    def close(self) -> None:
        super().close()
        if self._connected_here:
            ray.shutdown()

    def _receive(self, task: Any) -> Any:
        try:
            return ray.get(task)
        except ray.exceptions.RayError as error:
            return error
        finally:
            self._unfinished.discard(task)


def _copy_sources(folder: Path) -> list[str]:
    """The user's modules, which a function may import only when it is called. Data and weights beside them stay."""
    for name, module in users_modules().items():
        if (file := Path(vars(module).get("__file__") or "")).is_file():
            copy = folder.joinpath(*name.split("."))
            copy = copy / file.name if file.stem == "__init__" else copy.with_suffix(".py")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    return sorted(map(str, folder.iterdir()))


def _connect(address: str) -> None:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        if address != "auto":  # Ray would go on trying a wrong address for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        with TemporaryDirectory() as folder:
            sources = _copy_sources(Path(folder))
            ray.init(address, logging_level=logging.WARNING, runtime_env={"py_modules": sources} if sources else None)
    except (OSError, ValueError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        raise UserError(
            f"Cannot reach a Ray cluster at {address!r} ({error}). Start one with `ray start --head`, and give the "
            "HOST:PORT that it prints, or `auto` on one of its nodes."
        ) from None
