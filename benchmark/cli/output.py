"""The start and end of every command: progress, printing and the exit status."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import click

from rvbench.core.errors import UserError


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Only what the user set, so that each default is written once, in the library."""
    return {name: value for name, value in options.items() if value is not None and value != ()}


@contextmanager
def working() -> Iterator[None]:
    """Show progress, and keep whatever a user's model prints out of the results on stdout."""
    from rvbench.core.devices import keep_freed_memory
    from rvbench.core.progress import show_progress

    show_progress()
    keep_freed_memory()
    with redirect_stdout(sys.stderr):
        yield


def run_and_print(
    command: Callable[..., list[Any]],
    options: dict[str, Any],
    as_json: bool,
    show: Callable[[list[Any]], None],
    table_format: str = "markdown",
) -> list[Any]:
    """Call the library and print what finished. After failures, exit 2 if the user can mend them all, otherwise 3."""
    from rvbench.evaluation.failures import PartlyFailed
    from rvbench.reports.dry_run import plan_table

    failed = None
    try:
        with working():
            records = command(**given(options))
    except PartlyFailed as error:
        records, failed = error.records, error
    if as_json and records:
        print_json(records)
    elif records and options.get("dry_run"):
        click.echo(plan_table(records).render(table_format))
    elif records:
        show(records)
    if failed and all(isinstance(failure.error, UserError) for failure in failed.failures):
        raise failed
    if failed:
        click.echo(f"Failed: {failed}", err=True)
        sys.exit(3)
    return records


def print_json(records: Any) -> None:
    click.echo(json.dumps(records, indent=2))
