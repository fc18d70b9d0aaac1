"""The commands that attack."""

import sys
from typing import Any

import click

import rvbench
from rvbench.cli.options import (
    dry_run_option,
    evaluation_options,
    exit_after_failures,
    format_option,
    given,
    model_options,
    print_json,
    worker_options,
    working,
)
from rvbench.core.errors import UserError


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
    from rvbench.commands.run import PartlyFailed
    from rvbench.reports.plans import plan_table
    from rvbench.reports.runs import remarks, run_table

    failed = None
    try:
        with working():
            records = rvbench.run(**given(options))
    except PartlyFailed as error:
        records, failed = error.records, error
    if as_json and records:
        print_json(records)
    elif records and options["dry_run"]:
        click.echo(plan_table(records).render(table_format))
    elif records:
        click.echo(run_table(records).render(table_format))
        click.echo(remarks(records), err=table_format != "markdown", nl=False)
    if failed:
        exit_after_failures(failed)
    if fail_under is None or options["dry_run"]:
        return
    if (lowest := min(record["robust_accuracy"] for record in records)) < fail_under:
        click.echo(f"Robust accuracy {lowest:.4f} is below --fail-under {fail_under:g}.", err=True)
        sys.exit(1)


@click.command()
@click.option("--ensemble", multiple=True, metavar="NAMES", help="Like acn,vanilla.")
@click.option("--attack", multiple=True, metavar="NAMES", help="[default: fgsm,pgd]")
@model_options
@worker_options
@evaluation_options
def transfer(as_json: bool, **options: Any) -> None:
    """Measure how examples made on one member, or one of several models, fool the others."""
    from rvbench.commands.run import PartlyFailed
    from rvbench.reports.runs import remarks, transfer_table

    failed = None
    try:
        with working():
            records = rvbench.transfer(**given(options))
    except PartlyFailed as error:
        records, failed = error.records, error
    if as_json and records:
        print_json(records)
    elif records:
        click.echo("\n\n".join(transfer_table(record).render() for record in records))
        click.echo(remarks(records), nl=False)
    if failed:
        exit_after_failures(failed)
