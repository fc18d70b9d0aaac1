"""A plan is a list of tasks. Each says what it waits for, and the engine resumes it when that has ended."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rvbench.core.errors import UserError
from rvbench.execution.pool import Work, WorkerError

if TYPE_CHECKING:
    from rvbench.evaluation.engine.loop import Engine

Steps = Generator[Iterable["Task"], None, None]


@dataclass(eq=False)
class Task:
    """It runs once, however many others wait for it."""

    has_ended: bool = field(default=False, init=False)
    error: Exception | None = field(default=None, init=False)

    def steps(self, engine: "Engine") -> Steps:
        """Yields the tasks to wait for. If one of them fails, the `yield` raises NeedFailed, or the error of a job."""
        yield ()

    def keep(self) -> None:
        """Store the result. An error here ends the whole run, since nothing else could be stored either."""


@dataclass(eq=False, kw_only=True)
class Job(Task):
    """Work that may run in another process. Its `result` is what `save` returns."""

    work: Work
    save: Callable[[Any], Any]  # runs in this process as soon as the work has ended
    label: str = ""  # of the progress bar
    passes: int = 0  # by which it has yet to move that bar
    result: Any = None


class NeedFailed(Exception):
    """A task that another one waited for has failed, and has been reported."""


@dataclass(frozen=True)
class Failure:
    what: str
    error: Exception

    def __str__(self) -> str:
        named = isinstance(self.error, UserError | WorkerError)
        return f"{self.what}: {'' if named else type(self.error).__name__ + ': '}{self.error}"


class PartlyFailed(UserError):
    """Some tasks failed. `records` has the results of the others, which are also stored."""

    def __init__(self, failures: Sequence[Failure], records: list[Any]) -> None:
        self.failures, self.records = failures, records
        super().__init__("\n".join(sorted(set(map(str, failures)))))
