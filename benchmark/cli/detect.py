from typing import Any

import click

import rvbench
from rvbench.cli.flags import dry_run_option, evaluation_options, plot_option, worker_options
from rvbench.cli.output import run_and_print


@click.command()
@click.option("--detector", multiple=True, metavar="NAMES", help="Like mae_det,odds; see `rvbench list detectors`.")
@click.option("--attack", multiple=True, metavar="NAMES", help="Attacks that ignore the detector. [default: pgd]")
@click.option("--defense", metavar="NAME", help="The classifier to guard. [default: standard]")
@plot_option("the balanced accuracy against each attacker")
@worker_options
@dry_run_option
@evaluation_options
def detect(as_json: bool, table_format: str, **options: Any) -> None:
    """Measure detectors against attacks that ignore them, and against an attacker who knows them."""
    run_and_print(rvbench.detect, options, as_json, table_format)
