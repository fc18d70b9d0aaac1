"""The commands that only read the store. They never import torch."""

from typing import Any

import click

import rvbench
from rvbench.cli.options import format_option, json_option, print_json, results_option, together

reading_options = together(
    click.option("--dataset", metavar="NAME", help="Only this dataset."),
    click.option("--norm", metavar="linf|l2", help="Only this norm."),
    click.option("--eps", metavar="RADIUS", help="Only this radius."),
    results_option,
    format_option,
    json_option,
)


@click.command()
@click.option("--html", metavar="DIR", help="Also write DIR/index.html, a page that needs no network.")
@reading_options
def leaderboard(as_json: bool, table_format: str, **options: Any) -> None:
    """Rank the stored results by their worst case."""
    from rvbench.core.progress import show_progress
    from rvbench.reports.leaderboard import flat_leaderboard, leaderboard_tables

    show_progress()
    rows = rvbench.leaderboard(**options)
    if as_json:
        print_json(rows)
    else:
        tables = [flat_leaderboard(rows)] if table_format == "csv" else leaderboard_tables(rows)
        click.echo("\n\n".join(table.render(table_format) for table in tables))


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
