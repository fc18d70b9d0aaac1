"""The command that measures detectors."""

from typing import Any

import click

import rvbench
from rvbench.cli.options import (
    dry_run_option,
    evaluation_options,
    exit_after_failures,
    format_option,
    given,
    print_json,
    worker_options,
    working,
)


@click.command()
@click.option("--detector", multiple=True, metavar="NAMES", help="Like mae_det,odds; see `rvbench list detectors`.")
@click.option("--attack", multiple=True, metavar="NAMES", help="Attacks that ignore the detector. [default: pgd]")
@click.option("--defense", metavar="NAME", help="The classifier to guard. [default: standard]")
@worker_options
@dry_run_option
@format_option
@evaluation_options
def detect(as_json: bool, table_format: str, **options: Any) -> None:
    """Measure detectors against attacks that ignore them, and against an attacker who knows them."""
    from rvbench.commands.run import PartlyFailed
    from rvbench.reports.detection import detection_table
    from rvbench.reports.plans import plan_table
    from rvbench.reports.runs import remarks

    failed = None
    try:
        with working():
            records = rvbench.detect(**given(options))
    except PartlyFailed as error:
        records, failed = error.records, error
    if as_json and records:
        print_json(records)
    elif records and options["dry_run"]:
        click.echo(plan_table(records).render(table_format))
    elif records:
        click.echo(detection_table(records).render(table_format))
        by_detector = [record | {"defense": record["detector"], "defense_changes": {}} for record in records]
        click.echo(remarks(by_detector), err=table_format != "markdown", nl=False)
    if failed:
        exit_after_failures(failed)
