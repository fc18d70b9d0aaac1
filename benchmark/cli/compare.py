from typing import Any

import click

import rvbench
from rvbench.cli.flags import reading_options
from rvbench.cli.output import print_json, print_tables


@click.command()
@click.argument("first")
@click.argument("second")
@click.option("--measure", type=click.Choice(["robust", "transfer", "all"]), default="all", show_default=True)
@reading_options
def compare(as_json: bool, table_format: str, **options: Any) -> None:
    """Give the paired difference between two stored models, named as the leaderboard names them."""
    from rvbench.core.progress import show_progress

    show_progress()
    records = rvbench.compare(**options)
    if as_json:
        print_json(records)
    else:
        print_tables(records, table_format)
