"""The commands that attack."""

import sys
from typing import Any

import click

import rvbench
from rvbench.cli.options import evaluation_options, format_option, given, model_options, print_json, working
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
@format_option
@evaluation_options
def run(as_json: bool, table_format: str, fail_under: float | None, **options: Any) -> None:
    """Measure robust accuracy, for each defense or model, attack and radius."""
    if fail_under is not None and not 0 <= fail_under <= 1:
        raise UserError(f"--fail-under is a fraction between 0 and 1: did you mean {abs(fail_under) / 100:g}?")
    from rvbench.commands.run import PartlyFailed
    from rvbench.reports.runs import remarks, run_table

    failed = None
    try:
        with working():
            records = rvbench.run(**given(options))
    except PartlyFailed as error:
        records, failed = error.records, error
    if as_json and records:
        print_json(records)
    elif records:
        click.echo(run_table(records).render(table_format))
        click.echo(remarks(records), err=table_format != "markdown", nl=False)
    if failed and all(isinstance(failure.error, UserError) for failure in failed.failures):
        raise failed
    if failed:
        click.echo(f"Failed: {failed}", err=True)
        sys.exit(3)
    lowest = min(record["robust_accuracy"] for record in records)
    if fail_under is not None and lowest < fail_under:
        click.echo(f"Robust accuracy {lowest:.4f} is below --fail-under {fail_under:g}.", err=True)
        sys.exit(1)


@click.command()
@click.option("--ensemble", multiple=True, metavar="NAMES", help="Like acn,vanilla.")
@click.option("--attack", multiple=True, metavar="NAMES", help="[default: fgsm,pgd]")
@model_options
@evaluation_options
def transfer(as_json: bool, **options: Any) -> None:
    """Measure how examples made on one member, or one of several models, fool the others."""
    from rvbench.reports.runs import remarks, transfer_table

    with working():
        records = rvbench.transfer(**given(options))
    if as_json:
        print_json(records)
    else:
        click.echo("\n\n".join(transfer_table(record).render() for record in records))
        click.echo(remarks(records), nl=False)
