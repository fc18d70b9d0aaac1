"""The commands for the two papers."""

from typing import Any

import click

import rvbench
from rvbench.cli.config import config_option
from rvbench.cli.options import (
    carry_out,
    dry_run_option,
    format_option,
    given,
    json_option,
    key_values,
    results_option,
    together,
    worker_options,
)
from rvbench.records.store import Record

paper_options = together(
    click.argument("paper", metavar="mae|acn|all"),
    click.option("--table", multiple=True, metavar="NUMBERS", help="Only these tables, like 2,4a."),
    click.option("--n", type=int, help="Test images. [default: from the paper and the profile]"),
    click.option(
        "--set",
        "settings",
        multiple=True,
        callback=key_values,
        metavar="[NAME.]KEY=VALUE",
        help="Makes it all a variant.",
    ),
    format_option,
)


@click.command()
@paper_options
@click.option("--figure", multiple=True, metavar="NUMBERS", help="Only these figures.")
@click.option("--profile", metavar="quick|small|paper", help="quick runs on fashion-mini. [default: small]")
@click.option("--data-dir", metavar="DIR", help="Where the datasets are, if not in the cache. [$RVBENCH_DATA]")
@click.option("--device", metavar="DEVICE", help="auto, cpu, cuda, cuda:1 or mps. [default: auto]")
@click.option("--batch-size", type=int, help="Images a pass.")
@click.option("--no-train", is_flag=True, help="Fill only the cells whose weights exist.")
@worker_options
@dry_run_option
@results_option
@config_option
@json_option
def reproduce(as_json: bool, table_format: str, **options: Any) -> None:
    """Train and evaluate what a paper's tables and figures need, and write them."""

    def show(records: list[Record]) -> None:
        if options["table"] or not options["figure"]:
            asked = {name: options[name] for name in ("paper", "table", "n", "settings", "results")}
            scale = {"profile": records[0]["profile"], "n": records[0]["n"] if len(records) == 1 else options["n"]}
            click.echo(rvbench.tables(**asked | scale, table_format=table_format))
        for folder in dict.fromkeys(record["report"] for record in records):
            click.echo(f"The tables and figures are in {folder}.", err=True)

    carry_out(rvbench.reproduce, options, as_json, show, table_format)


@click.command()
@paper_options
@click.option("--profile", metavar="quick|small|paper", help="[default: the largest that has results]")
@click.option("--output", metavar="DIR", help="Also write all formats and the figures there.")
@click.option(
    "--results",
    envvar="RVBENCH_RESULTS",
    metavar="DIR",
    help="The result store. [default: $RVBENCH_RESULTS, rvbench-results, or the results that come with rvbench]",
)
def tables(**options: Any) -> None:
    """Print a paper's tables and claims from stored results: published, its protocol, and the worst case."""
    from rvbench.core.progress import show_progress

    show_progress()
    click.echo(rvbench.tables(**given(options)))
