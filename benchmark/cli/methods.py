"""The commands that train and list methods."""

import os
from typing import Any

import click

import rvbench
from rvbench.cli.options import given, json_option, print_json, setup_options, working


@click.command()
@click.option("--defense", multiple=True, metavar="NAMES", help="Like acn,vanilla.")
@click.option("--force", is_flag=True, help="Train even if there are weights.")
@click.option("--output", metavar="DIR", help="Also copy the weights here.")
@setup_options
def train(as_json: bool, defense: tuple[str, ...], **options: Any) -> None:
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


@click.command("list")
@click.argument("kind", required=False, metavar="[defenses|detectors|attacks|datasets]")
@json_option
def list_entries(kind: str | None, as_json: bool) -> None:
    """List what is registered. --json adds each method's settings."""
    records = rvbench.entries(kind)
    if as_json:
        print_json(records)
        return
    for each in dict.fromkeys(record["kind"] for record in records):
        click.echo(f"{each}:")
        for record in records:
            if record["kind"] == each:
                citation = f"\n{'':18}{record['citation']}" if record.get("citation") else ""
                click.echo(f"  {record['name']:15} {record['summary']}{citation}")
