from typing import Any

import click

from rvbench.cli.flags import evaluation_options, model_options, plot_option, worker_options
from rvbench.cli.output import run_and_print


@click.command()
@click.option("--defense", multiple=True, metavar="NAMES", help="Like pgd_at,trades, or FILE.py:CLASS.")
@model_options
@click.option("--steps", type=click.IntRange(min=2), help="Gradients for each image. [default: 64]")
@plot_option("accuracy against every radius")
@worker_options
@evaluation_options
def distances(as_json: bool, table_format: str, **options: Any) -> None:
    """Find how far each image must be changed to fool the model. The table also has the accuracy at each --eps."""
    from rvbench.api.distances import distance_records

    run_and_print(distance_records, options, as_json, table_format)
