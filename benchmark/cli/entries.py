import click

import rvbench
from rvbench.cli.flags import json_option
from rvbench.cli.output import print_json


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
