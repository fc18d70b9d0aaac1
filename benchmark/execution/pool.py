"""Jobs, and the loop that hands them out and takes their results."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

OnPass = Callable[[int], object]

RETRIES = 3  # of a job whose worker died


class WorkerError(RuntimeError):
    """A job failed in another process. The message names the original error."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """`function(work, on_pass)` may run anywhere. The other callables run in the driver."""

    function: Callable[[Any, OnPass], Any]
    work: Any
    reused: tuple[str, ...] = ()  # fields of the dataclass `work` that a worker keeps for later jobs
    on_pass: OnPass = lambda passes: None
    keep: Callable[[Any], object]  # writes the result to disk, on another thread; an error here ends the run
    then: Callable[[Any], object]  # may submit more jobs
    failed: Callable[[Exception], object]


class Pool:
    """Results are written as they arrive, on a thread that neither Ctrl-C nor a busy driver can hold up."""

    window = 1  # jobs handed out at once; each holds a copy of its images

    def __init__(self) -> None:
        self._waiting: deque[Job] = deque()
        self._running = 0
        self._ended: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._writer = ThreadPoolExecutor(1)
        self._closing, self._closed = threading.Lock(), False

    def start(self, job: Job) -> Future:
        raise NotImplementedError

    def stop(self) -> None:
        """End whatever still runs."""

    def submit(self, job: Job) -> None:
        self._waiting.append(job)

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def drain(self) -> None:
        """Return once every job has ended, also those submitted meanwhile."""
        while self.has_work:
            while self._waiting and self._running < self.window:
                self._hand_out(self._waiting.popleft())
            follow_up = self._ended.get()
            self._running -= 1
            follow_up()

    def close(self) -> None:
        with self._closing:
            self._closed = True
        try:
            self._writer.shutdown()
        finally:
            self.stop()

    def _hand_out(self, job: Job) -> None:
        self._running += 1
        self.start(job).add_done_callback(partial(self._arrived, job))

    def _arrived(self, job: Job, future: Future) -> None:
        with self._closing:
            if not self._closed:
                self._writer.submit(self._keep, job, future)

    def _keep(self, job: Job, future: Future) -> None:
        outcome = future.exception() or future.result()
        if isinstance(outcome, Exception):
            self._ended.put(partial(job.failed, outcome))
            return
        try:
            job.keep(outcome)
            self._ended.put(partial(job.then, outcome))
        except Exception as error:
            self._ended.put(partial(_raise, error))


def _raise(error: Exception) -> None:
    raise error


def finished(outcome: Any) -> Future:
    future: Future = Future()
    future.set_result(outcome)
    return future


class InProcess(Pool):
    def start(self, job: Job) -> Future:
        try:
            return finished(job.function(job.work, job.on_pass))
        except Exception as error:  # a user's model or attack can raise anything
            return finished(error)
