"""What the measuring commands do with their tasks."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rvbench.api.keywords import Planned
from rvbench.catalogue.setup import Setup
from rvbench.evaluation.engine.models import Subject
from rvbench.evaluation.engine.task import Failure, PartlyFailed, Task
from rvbench.records.naming import Naming
from rvbench.records.summaries import public_fields


def run_tasks(setup: Setup, tasks: Iterable[Task]) -> list[Failure]:
    """A dry run goes no further than this."""
    engine = setup.engine()
    failures = engine.run(tasks)
    if not engine.is_dry:
        return failures
    raise PartlyFailed(failures, []) if failures else Planned(engine.planned())


def measured(
    setup: Setup, subjects: Sequence[Subject], tasks: Iterable[Task], records: Callable[[], Iterable[Any]]
) -> list[Any]:
    """The public `records` of the tasks, under the names that the user gave to the subjects."""
    naming = Naming.of(setup.options["name"], list(map(str, subjects)))
    failures = run_tasks(setup, tasks)
    return finished(naming.applied(records(), setup.store), failures)


def finished(records: Iterable[Any], failures: Sequence[Failure]) -> list[Any]:
    public = list(map(public_fields, records))
    if failures:
        raise PartlyFailed(failures, public)
    return public


def only_record(setup: Setup, subject: Subject, tasks: Iterable[Task], records: Callable[[], Iterable[Any]]) -> Any:
    """For a function with one result: the last record, whole, or else the error itself."""
    naming = Naming.of(setup.options["name"], [str(subject)])
    if failures := run_tasks(setup, tasks):
        raise failures[0].error
    return naming.applied(records(), setup.store)[-1]
