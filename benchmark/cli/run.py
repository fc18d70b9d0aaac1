from typing import Any

import click
from click.core import ParameterSource

import rvbench
from rvbench.cli.flags import dry_run_option, evaluation_options, model_options, plot_option, worker_options
from rvbench.cli.output import run_and_print
from rvbench.core.errors import UserError


@click.command()
@click.option("--defense", multiple=True, metavar="NAMES", help="Like pgd_at,trades, or FILE.py:CLASS.")
@click.option("--attack", multiple=True, metavar="NAMES", help="Like fgsm,pgd, or FILE.py:CLASS. [default: cascade]")
@model_options
@click.option("--source", metavar="DEFENSE|SPEC", help="Craft the examples on this one instead.")
@click.option("--source-weights", metavar="FILE", help="For --source, as --weights is for --model.")
@click.option("--threat", multiple=True, metavar="NORM:EPS", help="Like linf:8/255,l2:0.5: each, and their union.")
@click.option("--target", metavar="least_likely|random|CLASS", help="Count the images driven to that class.")
@click.option("--8bit", "eight_bit", is_flag=True, help="Allow only examples that an 8-bit image file can hold.")
@click.option("--per-class", is_flag=True, help="Also give the accuracy of each class.")
@plot_option("accuracy against the radius")
@click.option("--save-adv", metavar="FILE.npz|FOLDER", help="Write the examples; as PNG files with --8bit.")
@click.option("--show", metavar="FILE.png", help="Draw some of them.")
@click.option("--fail-under", type=float, metavar="FRACTION", help="Exit 1 if a robust accuracy is below this.")
@worker_options
@dry_run_option
@evaluation_options
def run(as_json: bool, table_format: str, fail_under: float | None, **options: Any) -> None:
    """Measure robust accuracy, for each defense or model, attack and radius."""
    if fail_under is not None and not 0 <= fail_under <= 1:
        raise UserError(f"--fail-under is a fraction between 0 and 1: did you mean {abs(fail_under) / 100:g}?")
    if fail_under is not None and options["target"] is not None:
        raise UserError("--fail-under tests robust accuracy, which --target does not measure. Leave one out.")
    source = click.get_current_context().get_parameter_source
    for typed, overridden in ((["threat"], ["eps", "norm"]), (["eps", "norm"], ["threat"])):
        if any(source(name) is ParameterSource.COMMANDLINE for name in typed):
            options |= {name: None for name in overridden if source(name) is ParameterSource.DEFAULT_MAP}
    records = run_and_print(rvbench.run, options, as_json, table_format)
    if fail_under is None or options["dry_run"]:
        return
    if (lowest := min(record["robust_accuracy"] for record in records)) < fail_under:
        click.echo(f"Robust accuracy {lowest:.4f} is below --fail-under {fail_under:g}.", err=True)
        raise click.exceptions.Exit(1)
