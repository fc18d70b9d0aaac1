import os
from typing import Any

import click

import rvbench
from rvbench.cli.flags import setup_options
from rvbench.cli.output import given, print_json, working


@click.command()
@click.option("--defense", multiple=True, metavar="NAMES", help="Like acn,vanilla.")
@click.option("--force", is_flag=True, help="Train even if there are weights.")
@click.option("--output", metavar="DIR", help="Also copy the weights here.")
@setup_options
def train(as_json: bool, defense: tuple[str, ...], results: str, **options: Any) -> None:
    """Train defenses and cache their weights. An interrupted training resumes."""
    from rvbench.reports.runs import training_table

    with working():
        records = rvbench.train(defense, **given(options))
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0":  # under torchrun, the first process prints
        return
    if as_json:
        print_json(records)
    else:
        click.echo(training_table(records).render())
