"""Both ends of a job that runs in another process."""

import io
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import torch

from rvbench.core.devices import keep_freed_memory
from rvbench.core.errors import UserError
from rvbench.core.progress import show_progress
from rvbench.core.threads import without_spinning
from rvbench.execution.payloads import Payload, pack
from rvbench.execution.pool import Job, OnPass, Pool, WorkerError, finished

_KEPT_VALUES = 2  # a shard's model and its source

_opened: dict[str, Any] = {}


@dataclass(frozen=True)
class Request:
    call: Payload  # the function and its work
    threads: int  # the driver's: another count would sum floats in another order, and could change a verdict
    versions: str


class RemotePool(Pool):
    def __init__(self) -> None:
        super().__init__()
        self._packed: dict[int, tuple[Any, Payload]] = {}  # holding the object keeps its id from being used again

    def send(self, request: Request, reused: dict[str, Payload], on_pass: OnPass) -> Future:
        raise NotImplementedError

    def start(self, job: Job) -> Future:
        values = {name: value for name in job.reused if (value := getattr(job.work, name)) is not None}
        try:
            reused = {name: self._pack_once(value) for name, value in values.items()}
            call = pack((job.function, replace(job.work, **dict.fromkeys(values)) if values else job.work))
        except UserError as error:
            return finished(error)
        return self.send(Request(call, torch.get_num_threads(), _versions()), reused, job.on_pass)

    def _pack_once(self, value: Any) -> Payload:
        if id(value) not in self._packed:
            self._packed[id(value)] = value, pack(value)
        return self._packed[id(value)][1]


def run_request(request: Request, reused: dict[str, Payload], on_pass: OnPass, on_line: Callable[[str], object]) -> Any:
    """The job's result, or its error in a form that the driver can always unpickle.

    It empties `reused`, so that a training set is not held both packed and opened.
    """
    if request.versions != _versions():
        return UserError(
            f"A worker has {_versions()}, but this machine has {request.versions}. Install the same on all."
        )
    keep_freed_memory()
    show_progress()
    torch.set_num_threads(request.threads)
    try:
        with redirect_stderr(_Lines(on_line)), without_spinning():
            values = {name: _open_once(reused.pop(name)) for name in list(reused)}
            function, work = request.call.open()
            return function(replace(work, **values) if values else work, on_pass)
    except UserError as error:
        return UserError(str(error))
    except (Exception, SystemExit) as error:  # a user's model or attack can raise anything
        described = WorkerError(f"{type(error).__name__}: {error}")
        described.add_note(traceback.format_exc())
        return described


def _open_once(payload: Payload) -> Any:
    _opened[payload.key] = _opened.pop(payload.key) if payload.key in _opened else payload.open()
    for key in list(_opened)[:-_KEPT_VALUES]:
        del _opened[key]
    return _opened[payload.key]


def _versions() -> str:
    return f"rvbench {version('rvbench')} and torch {torch.__version__.partition('+')[0]}"


class _Lines(io.StringIO):
    """Passes each message and line of progress on to the driver."""

    def __init__(self, on_line: Callable[[str], object]) -> None:
        super().__init__()
        self.on_line = on_line

    def write(self, text: str) -> int:
        if text.strip() and not text.startswith(("\r", "\x1b")):  # many workers cannot share one animated bar
            self.on_line(text.strip())
        return len(text)
