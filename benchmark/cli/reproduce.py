from typing import Any

import click

import rvbench
from rvbench.cli.config import config_option
from rvbench.cli.flags import dry_run_option, json_option, paper_options, results_option, worker_options
from rvbench.cli.output import run_and_print
from rvbench.records.schema import PaperReport


@click.command()
@paper_options
@click.option("--figure", multiple=True, metavar="NUMBERS", help="Only these figures.")
@click.option("--profile", metavar="quick|small|medium|gpu|paper", help="quick runs on fashion-mini. [default: small]")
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

    def show(records: list[PaperReport]) -> None:
        if options["table"] or not options["figure"]:
            asked = {name: options[name] for name in ("paper", "table", "settings", "results")}
            n = records[0]["n"] if len(records) == 1 else options["n"]
            click.echo(rvbench.tables(**asked, profile=records[0]["profile"], n=n, table_format=table_format))
        for folder in dict.fromkeys(record["report"] for record in records):
            click.echo(f"The tables and figures are in {folder}.", err=True)

    run_and_print(rvbench.reproduce, options, as_json, table_format, show)
