"""The command that checks an evaluation."""

from typing import Any

import click

import rvbench
from rvbench.cli.options import evaluation_options, exit_after_failures, given, model_options, print_json, working


@click.command()
@click.option("--defense", multiple=True, metavar="NAMES", help="Like acn,pgd_at; see `rvbench list defenses`.")
@model_options
@evaluation_options
def audit(as_json: bool, **options: Any) -> None:
    """Check whether a robustness figure can be believed, and say what to do if not."""
    from rvbench.commands.run import PartlyFailed
    from rvbench.reports.audit import audit_reports

    failed = None
    try:
        with working():
            records = rvbench.audit(**given(options))
    except PartlyFailed as error:
        records, failed = error.records, error
    if as_json and records:
        print_json(records)
    elif records:
        click.echo("\n\n".join(audit_reports(records)))
    if failed:
        exit_after_failures(failed)
