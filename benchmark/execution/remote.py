"""Both ends of a job that runs in another process."""

import io
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any, TextIO

import torch

from rvbench.core.devices import keep_freed_memory
from rvbench.core.errors import UserError
from rvbench.core.progress import show_progress, shows_progress
from rvbench.core.threads import without_spinning
from rvbench.execution.payloads import Payload, pack
from rvbench.execution.pool import OnPass, Pool, Work, WorkerError, finished

_KEPT_VALUES = 2  # a shard's model and its source

_opened: dict[str, Any] = {}


@dataclass(frozen=True)
class Request:
    work: Payload
    threads: int  # the driver's: another count would sum floats in another order, and could change a verdict
    versions: str
    shows_progress: bool


class RemotePool(Pool):
    """Threads wait for the results and save them, so that neither Ctrl-C nor a busy driver holds one up."""

    def __init__(self, attendants: int, window: int) -> None:
        self.window, self._attendants, self._saving = window, ThreadPoolExecutor(attendants), threading.Lock()
        self._packed: dict[int, tuple[Any, Payload]] = {}  # holding the object keeps its id from being used again

    def send(self, request: Request, reused: dict[str, Payload]) -> Callable[[], Any]:
        """Returns a function that waits for the result or the error."""
        raise NotImplementedError

    def stop(self) -> None:
        """End the jobs that still run."""
        raise NotImplementedError

    def start(self, work: Work, save: Callable[[Any], Any], on_pass: OnPass) -> Future:
        values = {name: value for name in work.reused if (value := getattr(work, name)) is not None}
        try:
            reused = {name: self._pack_once(value) for name, value in values.items()}
            rest = pack(replace(work, **dict.fromkeys(values)))
        except UserError as error:
            return finished(error)
        request = Request(rest, torch.get_num_threads(), _versions(), shows_progress())
        return self._attendants.submit(self._attend, self.send(request, reused), save)

    def close(self) -> None:
        self._attendants.shutdown(wait=False, cancel_futures=True)
        self.stop()
        self._attendants.shutdown()

    def _attend(self, receive: Callable[[], Any], save: Callable[[Any], Any]) -> Any:
        outcome = receive()
        with self._saving:
            return outcome if isinstance(outcome, Exception) else save(outcome)

    def _pack_once(self, value: Any) -> Payload:
        if id(value) not in self._packed:
            self._packed[id(value)] = value, pack(value)
        return self._packed[id(value)][1]


def run_request(request: Request, reused: dict[str, Payload]) -> Any:
    """The job's result, or its error in a form that the driver can always unpickle.

    It empties `reused`, so that a training set is not held both packed and opened.
    """
    if request.versions != _versions():
        return UserError(
            f"A worker has {_versions()}, but this machine has {request.versions}. Install the same on all."
        )
    keep_freed_memory()
    show_progress(request.shows_progress)
    torch.set_num_threads(request.threads)
    try:
        with redirect_stderr(_Lines(sys.stderr)), without_spinning():
            values = {name: _open_once(reused.pop(name)) for name in list(reused)}
            return replace(request.work.open(), **values)(lambda passes: None)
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
    """Passes each message and line of progress on to the worker's stderr, which the user sees."""

    def __init__(self, stderr: TextIO) -> None:
        super().__init__()
        self.stderr = stderr

    def write(self, text: str) -> int:
        if text.strip() and not text.startswith(("\r", "\x1b")):  # many workers cannot share one animated bar
            print(text.strip(), file=self.stderr, flush=True)
        return len(text)
