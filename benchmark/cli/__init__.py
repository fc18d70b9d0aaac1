"""The command line. It parses, calls the library and prints; torch is imported only once a command runs."""

import gc
import os
import sys
from collections.abc import Callable
from functools import partial
from inspect import unwrap
from pkgutil import resolve_name
from typing import Any, NamedTuple

import click
from click.core import ParameterSource

from rvbench.cli import output
from rvbench.cli.flags import parameter
from rvbench.core.errors import UserError
from rvbench.options import Options, completed, offered


class Command(NamedTuple):
    help: str
    show: Callable[[Any, Options], None] = output.print_tables
    function: str = ""  # in the module of api/ that has the command's name, if it is not the public one


COMMANDS = {
    "run": Command("Measure robust accuracy, for each defense or model, attack and radius.", output.print_runs),
    "transfer": Command("Measure how examples made on one member, or one of several models, fool the others."),
    "audit": Command(
        "Check whether a robustness figure can be believed, and say what to do if not.", output.print_audits
    ),
    "distances": Command("Find how far each image must be changed to fool the model.", function="distance_records"),
    "certify": Command(
        "Prove a lower bound on the robust accuracy of a small ReLU network, or of any model as smoothed by noise.",
        function="certificate_records",
    ),
    "corruptions": Command(
        "Measure accuracy on the common corruptions in FOLDER: CIFAR-10-C, CIFAR-100-C or ImageNet-C."
    ),
    "detect": Command("Measure detectors against attacks that ignore them, and against an attacker who knows them."),
    "train": Command("Train defenses and cache their weights. An interrupted training resumes."),
    "entries": Command("List what is registered. --json adds each method's settings.", output.print_entries),
    "reproduce": Command(
        "Train and evaluate what a paper's tables and figures need, and write them.", output.print_papers
    ),
    "tables": Command(
        "Print a paper's stored tables and claims: published figures beside measured ones.", output.print_text
    ),
    "leaderboard": Command("Rank the stored results by their worst case."),
    "compare": Command("Give the paired difference between two stored models, named as the leaderboard names them."),
}


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except BaseException as error:  # left to Python, a crash would exit 1, and a model's sys.exit(0) would exit 0
            sys.exit(output.report_error(error))


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="rvbench")
def main() -> None:
    """How robust is this image classifier really?"""


def _run(name: str, /, **given: Any) -> None:
    """Print what finished. After failures, exit 2 if the user can mend them all, and otherwise 3."""
    from rvbench.api.keywords import call
    from rvbench.evaluation.engine.task import PartlyFailed

    options, failed = completed(offered(name, "shell"), _typed(given)), None
    _check_fail_under(options)
    function = _imported(name)
    try:
        with output.working():
            result = call(function, options)
    except PartlyFailed as error:
        result, failed = error.records, error
    is_follower = "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0"  # under torchrun, the first prints
    if (result or not failed) and not is_follower:
        show = output.print_tables if options["dry_run"] else COMMANDS[name].show
        (output.print_json if options["as_json"] else show)(result, options)
    if failed and all(isinstance(failure.error, UserError) for failure in failed.failures):
        raise failed
    if failed:
        click.echo(f"Failed: {failed}", err=True)
        raise click.exceptions.Exit(3)
    bar = None if options["dry_run"] else options["fail_under"]
    if bar is not None and (lowest := min(record["robust_accuracy"] for record in result)) < bar:
        click.echo(f"Robust accuracy {lowest:.4f} is below --fail-under {bar:g}.", err=True)
        raise click.exceptions.Exit(1)


def _imported(name: str) -> Callable[[Options], Any]:
    """What the first import makes lasts as long as the process, so the collector need never search it."""
    is_first = "torch" not in sys.modules
    if is_first:
        gc.disable()
    try:
        return unwrap(resolve_name(f"rvbench.api.{name}:{COMMANDS[name].function or name}"))
    finally:
        if is_first:
            gc.freeze()
            gc.enable()


def _typed(given: dict[str, Any]) -> dict[str, Any]:
    """A threat on the command line overrides that of --config, in whichever way each is written."""
    source = click.get_current_context().get_parameter_source
    for typed, overridden in ((["threat"], ["eps", "norm"]), (["eps", "norm"], ["threat"])):
        if any(source(name) is ParameterSource.COMMANDLINE for name in typed):
            given |= {name: None for name in overridden if source(name) is ParameterSource.DEFAULT_MAP}
    return {name: value for name, value in given.items() if value != ()}


def _check_fail_under(options: Options) -> None:
    bar = options["fail_under"]
    if bar is not None and not 0 <= bar <= 1:
        raise UserError(f"--fail-under is a fraction between 0 and 1: did you mean {abs(bar) / 100:g}?")
    if bar is not None and options["target"] is not None:
        raise UserError("--fail-under tests robust accuracy, which --target does not measure. Leave one out.")


for _name, _command in COMMANDS.items():
    _parameters = [parameter(*each) for each in offered(_name, "shell").items()]
    _typed_as = "list" if _name == "entries" else _name
    main.add_command(click.Command(_typed_as, callback=partial(_run, _name), params=_parameters, help=_command.help))
