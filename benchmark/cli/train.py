import os
from typing import Any

import click

import rvbench
from rvbench.cli.flags import format_option, setup_options
from rvbench.cli.output import given, print_json, print_tables, working


@click.command()
@click.option("--defense", multiple=True, metavar="NAMES", help="Like acn,vanilla.")
@click.option("--force", is_flag=True, help="Train even if there are weights.")
@click.option("--output", metavar="DIR", help="Also copy the weights here.")
@format_option
@setup_options
def train(as_json: bool, table_format: str, defense: tuple[str, ...], **options: Any) -> None:
    """Train defenses and cache their weights. An interrupted training resumes."""
    with working():
        records = rvbench.train(defense, **given(options))
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0":  # under torchrun, the first process prints
        return
    if as_json:
        print_json(records)
    else:
        print_tables(records, table_format)
