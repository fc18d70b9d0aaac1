from typing import Any

import click

import rvbench
from rvbench.cli.flags import reading_options
from rvbench.cli.output import print_json


@click.command()
@click.argument("first")
@click.argument("second")
@reading_options
def compare(as_json: bool, table_format: str, **options: Any) -> None:
    """Give the paired difference between two stored models, named as the leaderboard names them."""
    from rvbench.core.progress import show_progress
    from rvbench.reports.leaderboard import comparison_table

    show_progress()
    records = rvbench.compare(**options)
    if as_json:
        print_json(records)
    else:
        click.echo(comparison_table(records).render(table_format))
