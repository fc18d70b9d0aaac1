from typing import Any

import click

from rvbench.cli.flags import evaluation_options, model_options, plot_option, worker_options
from rvbench.cli.output import run_and_print


@click.command()
@click.option("--defense", multiple=True, metavar="NAMES", help="Like pgd_at,trades, or FILE.py:CLASS.")
@model_options
@plot_option("both bounds against the radius")
@worker_options
@evaluation_options
def certify(as_json: bool, table_format: str, **options: Any) -> None:
    """Prove a lower bound on the robust accuracy of a small ReLU network, in linf or l2."""
    from rvbench.api.certify import certificate_records

    run_and_print(certificate_records, options, as_json, table_format)
