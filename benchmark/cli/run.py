from typing import Any

import click

import rvbench
from rvbench.cli.flags import dry_run_option, evaluation_options, format_option, model_options, worker_options
from rvbench.cli.output import run_and_print
from rvbench.core.errors import UserError
from rvbench.records.schema import RunRecord


@click.command()
@click.option("--defense", multiple=True, metavar="NAMES", help="Like pgd_at,trades; see `rvbench list defenses`.")
@click.option("--attack", multiple=True, metavar="NAMES", help="Like fgsm,pgd. [default: cascade]")
@model_options
@click.option("--source", metavar="DEFENSE", help="Craft the examples on this one instead.")
@click.option("--plot", metavar="FILE.png", help="Draw accuracy against the radius.")
@click.option("--save-adv", metavar="FILE.npz", help="Write the adversarial examples.")
@click.option("--show", metavar="FILE.png", help="Draw some of them.")
@click.option("--fail-under", type=float, metavar="FRACTION", help="Exit 1 if a robust accuracy is below this.")
@worker_options
@dry_run_option
@format_option
@evaluation_options
def run(as_json: bool, table_format: str, fail_under: float | None, **options: Any) -> None:
    """Measure robust accuracy, for each defense or model, attack and radius."""
    if fail_under is not None and not 0 <= fail_under <= 1:
        raise UserError(f"--fail-under is a fraction between 0 and 1: did you mean {abs(fail_under) / 100:g}?")
    from rvbench.reports.runs import remarks, run_table

    def show(records: list[RunRecord]) -> None:
        click.echo(run_table(records).render(table_format))
        click.echo(remarks(records), err=table_format != "markdown", nl=False)

    records = run_and_print(rvbench.run, options, as_json, show, table_format)
    if fail_under is None or options["dry_run"]:
        return
    if (lowest := min(record["robust_accuracy"] for record in records)) < fail_under:
        click.echo(f"Robust accuracy {lowest:.4f} is below --fail-under {fail_under:g}.", err=True)
        raise click.exceptions.Exit(1)
