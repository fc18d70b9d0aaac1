from typing import Any

import click

import rvbench
from rvbench.cli.flags import evaluation_options, model_options, plot_option, worker_options
from rvbench.cli.output import run_and_print


@click.command()
@click.option("--ensemble", multiple=True, metavar="NAMES", help="Like acn,vanilla.")
@click.option("--attack", multiple=True, metavar="NAMES", help="[default: fgsm,pgd]")
@model_options
@click.option("--success-rate", is_flag=True, help="Show that of the attack, on the images that all get right.")
@plot_option("each matrix")
@worker_options
@evaluation_options
def transfer(as_json: bool, table_format: str, **options: Any) -> None:
    """Measure how examples made on one member, or one of several models, fool the others."""
    run_and_print(rvbench.transfer, options, as_json, table_format)
