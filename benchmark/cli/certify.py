from typing import Any

import click

from rvbench.cli.flags import evaluation_options, format_option, model_options, worker_options
from rvbench.cli.output import run_and_print, table_printer


@click.command()
@click.option("--defense", multiple=True, metavar="NAMES", help="Like pgd_at,trades; see `rvbench list defenses`.")
@model_options
@click.option("--plot", metavar="FILE.png", help="Draw both bounds against the radius.")
@worker_options
@format_option
@evaluation_options
def certify(as_json: bool, table_format: str, **options: Any) -> None:
    """Prove a lower bound on the robust accuracy of a small ReLU network, in linf or l2."""
    from rvbench.api.certify import certificate_records
    from rvbench.reports.measures import certificate_table

    run_and_print(certificate_records, options, as_json, table_printer(certificate_table, table_format))
