"""What went wrong in one part of a command while the other parts went on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rvbench.core.errors import UserError
from rvbench.execution.pool import WorkerError


@dataclass(frozen=True)
class Failure:
    what: str
    error: Exception

    def __str__(self) -> str:
        named = isinstance(self.error, UserError | WorkerError)
        return f"{self.what}: {'' if named else type(self.error).__name__ + ': '}{self.error}"


class PartlyFailed(UserError):
    """Some cells failed. `records` has the others, which are also stored."""

    def __init__(self, failures: Sequence[Failure], records: list[Any]) -> None:
        self.failures, self.records = failures, records
        super().__init__("\n".join(sorted(map(str, failures))))
