from typing import Any

import click

import rvbench
from rvbench.cli.flags import reading_options
from rvbench.cli.output import print_json, print_tables


@click.command()
@click.option("--html", metavar="DIR", help="Also write DIR/index.html, a page that needs no network.")
@reading_options
def leaderboard(as_json: bool, table_format: str, **options: Any) -> None:
    """Rank the stored results by their worst case."""
    from rvbench.core.progress import show_progress

    show_progress()
    rows = rvbench.leaderboard(**options)
    if as_json:
        print_json(rows)
    else:
        print_tables(rows, table_format)
