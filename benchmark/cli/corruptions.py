from typing import Any

import click

from rvbench.cli.flags import format_option, model_options, sample_options, worker_options
from rvbench.cli.output import run_and_print, table_printer


@click.command()
@click.argument("folder")
@click.option("--defense", multiple=True, metavar="NAMES", help="Like pgd_at,trades, as trained on --dataset.")
@model_options
@click.option("--plot", metavar="FILE.png", help="Draw the mean accuracy against the severity.")
@worker_options
@format_option
@sample_options
def corruptions(as_json: bool, table_format: str, **options: Any) -> None:
    """Measure accuracy on the common corruptions in FOLDER: CIFAR-10-C, CIFAR-100-C or ImageNet-C."""
    from rvbench.api.corruptions import corruption_records
    from rvbench.reports.measures import corruption_table

    run_and_print(corruption_records, options, as_json, table_printer(corruption_table, table_format))
