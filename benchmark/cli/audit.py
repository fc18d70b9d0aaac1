from typing import Any

import click

import rvbench
from rvbench.cli.flags import evaluation_options, model_options, plot_option, worker_options
from rvbench.cli.output import run_and_print
from rvbench.records.schema import RunRecord


@click.command()
@click.option("--defense", multiple=True, metavar="NAMES", help="Like acn,pgd_at; see `rvbench list defenses`.")
@model_options
@click.option("--nearest", type=int, metavar="N", help="Survivors on which to run AutoAttack. [default: 8]")
@plot_option("the accuracy under each attack")
@worker_options
@evaluation_options
def audit(as_json: bool, table_format: str, **options: Any) -> None:
    """Check whether a robustness figure can be believed, and say what to do if not."""
    from rvbench.reports.audit import audit_reports

    def show(records: list[RunRecord]) -> None:
        click.echo("\n\n".join(audit_reports(records)))

    run_and_print(rvbench.audit, options, as_json, table_format, show if table_format == "markdown" else None)
