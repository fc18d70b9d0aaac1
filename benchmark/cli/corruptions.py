from typing import Any

import click

import rvbench
from rvbench.cli.flags import model_options, plot_option, sample_options, worker_options
from rvbench.cli.output import run_and_print


@click.command()
@click.argument("folder")
@click.option("--defense", multiple=True, metavar="NAMES", help="Like pgd_at,trades, as trained on --dataset.")
@model_options
@plot_option("the mean accuracy against the severity")
@worker_options
@sample_options
def corruptions(as_json: bool, table_format: str, **options: Any) -> None:
    """Measure accuracy on the common corruptions in FOLDER: CIFAR-10-C, CIFAR-100-C or ImageNet-C."""
    run_and_print(rvbench.corruptions, options, as_json, table_format)
