from typing import Any

import click

from rvbench.cli.flags import evaluation_options, format_option, model_options, worker_options
from rvbench.cli.output import run_and_print, table_printer


@click.command()
@click.option("--defense", multiple=True, metavar="NAMES", help="Like pgd_at,trades; see `rvbench list defenses`.")
@model_options
@click.option("--steps", type=click.IntRange(min=2), help="Gradients for each image. [default: 64]")
@click.option("--plot", metavar="FILE.png", help="Draw accuracy against every radius.")
@worker_options
@format_option
@evaluation_options
def distances(as_json: bool, table_format: str, **options: Any) -> None:
    """Find how far each image must be changed to fool the model. The table also has the accuracy at each --eps."""
    from rvbench.api.distances import distance_records
    from rvbench.reports.measures import distance_table

    run_and_print(distance_records, options, as_json, table_printer(distance_table, table_format))
