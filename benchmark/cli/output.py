"""The start and end of every command: progress, printing and the exit status."""

import atexit
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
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
    with _descriptor_redirected() if sys.stdout is sys.__stdout__ else nullcontext(), redirect_stdout(sys.stderr):
        yield


@contextmanager
def _descriptor_redirected() -> Iterator[None]:
    """C code and child processes write to file descriptor 1, whatever `sys.stdout` is."""
    results = os.dup(1)
    _divert_stdout()
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(results, 1)
        os.close(results)
        atexit.register(_divert_stdout)  # C writes its buffer only as the process ends


def _divert_stdout() -> None:
    with suppress(OSError):  # nobody reads it any more
        sys.stdout.flush()
    os.dup2(2, 1)


def report_error(error: BaseException) -> int:
    """Print why the command ended, and return its exit status."""
    if isinstance(error, BrokenPipeError):  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    if isinstance(error, KeyboardInterrupt):
        click.echo("\nInterrupted. Finished work is kept; the same command goes on from there.", err=True)
        return 130
    if isinstance(error, UserError):
        click.echo(f"Error: {error}", err=True)
        return 2
    from rvbench.core.devices import is_out_of_memory

    if is_out_of_memory(error):
        click.echo(
            "Error: Out of memory. Lower --batch-size, or use another --device. Finished work is kept.", err=True
        )
        return 2
    traceback.print_exception(error)
    return 3


def run_and_print(
    command: Callable[..., list[Any]],
    options: dict[str, Any],
    as_json: bool,
    table_format: str,
    show: Callable[[list[Any]], None] | None = None,
) -> list[Any]:
    """Call the library and print what finished. After failures, exit 2 if the user can mend them all, otherwise 3."""
    from rvbench.evaluation.failures import PartlyFailed

    failed = None
    try:
        with working():
            records = command(**given(options))
    except PartlyFailed as error:
        records, failed = error.records, error
    if as_json and records:
        print_json(records)
    elif records and show and not options.get("dry_run"):
        show(records)
    elif records:
        print_tables(records, table_format, success_rate=options.get("success_rate", False))
    if failed and all(isinstance(failure.error, UserError) for failure in failed.failures):
        raise failed
    if failed:
        click.echo(f"Failed: {failed}", err=True)
        raise click.exceptions.Exit(3)
    return records


def print_tables(records: list[Any], table_format: str, *, success_rate: bool = False) -> None:
    """Of the remarks that follow them, only the warnings go into a LaTeX or CSV file too."""
    from rvbench.reports.display import text_of
    from rvbench.reports.remarks import remarks

    click.echo(text_of(records, table_format, success_rate=success_rate))
    click.echo(remarks(records), err=table_format != "markdown", nl=False)


def print_json(records: Any) -> None:
    click.echo(json.dumps(records, indent=2))
