from typing import Any

import click

import rvbench
from rvbench.cli.flags import paper_options
from rvbench.cli.output import given


@click.command()
@paper_options
@click.option("--profile", metavar="quick|small|medium|gpu|paper", help="[default: the largest that your store has]")
@click.option("--output", metavar="DIR", help="Also write all formats and the figures there.")
@click.option(
    "--results",
    envvar="RVBENCH_RESULTS",
    metavar="DIR",
    help="The result store. [default: $RVBENCH_RESULTS, rvbench-results, or the results that come with rvbench]",
)
def tables(**options: Any) -> None:
    """Print a paper's tables and claims from stored results: the published figures beside the measured ones."""
    from rvbench.core.progress import show_progress

    show_progress()
    click.echo(rvbench.tables(**given(options)))
