"""The start and end of every command: progress, printing and the exit status."""

import atexit
import json
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from inspect import unwrap
from itertools import groupby
from typing import Any

import click

from rvbench.core.errors import UserError
from rvbench.options import Options


@contextmanager
def working() -> Iterator[None]:
    """Show progress, and keep whatever a user's model prints out of the results on stdout."""
    from rvbench.core.progress import show_progress

    show_progress()
    if "torch" in sys.modules:
        from rvbench.core.devices import keep_freed_memory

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


def print_tables(records: list[Any], options: Options) -> None:
    """Of the remarks that follow them, only the warnings go into a LaTeX or CSV file too."""
    from rvbench.reports.display import kind_of, text_of
    from rvbench.reports.remarks import remarks

    command = str(click.get_current_context().command.name)
    kind = kind_of(command, dry_run=options["dry_run"], success_rate=options["success_rate"])
    click.echo(text_of(kind, records, options["table_format"]))
    click.echo(remarks(records), err=options["table_format"] != "markdown", nl=False)


def print_runs(records: list[Any], options: Options) -> None:
    if options["cite"]:
        from rvbench.api.cite import cite

        click.echo(cite(records))
    else:
        print_tables(records, options)


def print_audits(records: list[Any], options: Options) -> None:
    from rvbench.reports.audit import audit_reports

    if options["table_format"] == "markdown":
        click.echo("\n\n".join(audit_reports(records)))
    else:
        print_tables(records, options)


def print_entries(records: list[Any], options: Options) -> None:
    for kind, alike in groupby(records, lambda record: record["kind"]):
        click.echo(f"{kind}:")
        for record in alike:
            citation = f"\n{'':18}{record['citation']}" if record.get("citation") else ""
            click.echo(f"  {record['name']:15} {record['summary']}{citation}")


def print_papers(records: list[Any], options: Options) -> None:
    from rvbench.api.tables import tables

    if options["table"] or not options["figure"]:
        n = records[0]["n"] if len(records) == 1 else options["n"]
        click.echo(unwrap(tables)(options | {"profile": records[0]["profile"], "n": n}))
    for folder in dict.fromkeys(record["report"] for record in records):
        click.echo(f"The tables and figures are in {folder}.", err=True)


def print_json(records: list[Any], options: Options) -> None:
    click.echo(json.dumps(records, indent=2))


def print_text(text: Any, options: Options) -> None:
    click.echo(text)
