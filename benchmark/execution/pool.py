"""Where a job's work runs. The plain pool runs it in this process."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ClassVar, Protocol

OnPass = Callable[[int], object]

RETRIES = 3  # of a job whose worker died


class WorkerError(RuntimeError):
    """A job failed in another process. The message names the original error."""


class Work(Protocol):
    """A dataclass that can be called in any process."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    reused: ClassVar[tuple[str, ...]]  # the fields that a worker keeps for later jobs

    def __call__(self, on_pass: OnPass) -> Any: ...


class Pool:
    window = 1  # jobs handed out at once; each holds a copy of its images

    def start(self, work: Work, save: Callable[[Any], Any], on_pass: OnPass) -> Future:
        """The future's result is what `save` makes of the work's, or the work's error. An error of `save` is raised."""
        try:
            result = work(on_pass)
        except Exception as error:  # a user's model or attack can raise anything
            return finished(error)
        return finished(save(result))

    def close(self) -> None:
        """End whatever still runs."""


def finished(outcome: Any) -> Future:
    future: Future = Future()
    future.set_result(outcome)
    return future
