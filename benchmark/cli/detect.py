from typing import Any

import click

import rvbench
from rvbench.cli.flags import dry_run_option, evaluation_options, format_option, worker_options
from rvbench.cli.output import run_and_print
from rvbench.records.schema import DetectionRecord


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
    from rvbench.reports.detection import detection_table
    from rvbench.reports.runs import remarks

    def show(records: list[DetectionRecord]) -> None:
        click.echo(detection_table(records).render(table_format))
        by_detector: list[DetectionRecord] = [
            record | {"defense": record["detector"], "defense_changes": {}} for record in records
        ]
        click.echo(remarks(by_detector), err=table_format != "markdown", nl=False)

    run_and_print(rvbench.detect, options, as_json, show, table_format)
