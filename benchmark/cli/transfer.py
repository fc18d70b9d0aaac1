from typing import Any

import click

import rvbench
from rvbench.cli.flags import evaluation_options, model_options, worker_options
from rvbench.cli.output import run_and_print
from rvbench.records.schema import TransferRecord


@click.command()
@click.option("--ensemble", multiple=True, metavar="NAMES", help="Like acn,vanilla.")
@click.option("--attack", multiple=True, metavar="NAMES", help="[default: fgsm,pgd]")
@model_options
@worker_options
@evaluation_options
def transfer(as_json: bool, **options: Any) -> None:
    """Measure how examples made on one member, or one of several models, fool the others."""
    from rvbench.reports.runs import remarks, transfer_table

    def show(records: list[TransferRecord]) -> None:
        click.echo("\n\n".join(transfer_table(record).render() for record in records))
        click.echo(remarks(records), nl=False)

    run_and_print(rvbench.transfer, options, as_json, show)
