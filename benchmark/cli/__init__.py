"""The command line. It parses, calls the library and prints; torch is imported only once a command runs."""

import sys
from contextvars import copy_context
from typing import Any

import click

from rvbench.api.keywords import in_shell
from rvbench.cli import (
    audit,
    certify,
    compare,
    corruptions,
    detect,
    distances,
    entries,
    leaderboard,
    reproduce,
    run,
    tables,
    train,
    transfer,
)
from rvbench.cli.output import report_error


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        context = copy_context()
        context.run(in_shell.set, True)
        try:
            return context.run(super().invoke, ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except BaseException as error:  # left to Python, a crash would exit 1, and a model's sys.exit(0) would exit 0
            sys.exit(report_error(error))


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="rvbench")
def main() -> None:
    """How robust is this image classifier really?"""


for command in (
    run.run,
    transfer.transfer,
    audit.audit,
    distances.distances,
    certify.certify,
    corruptions.corruptions,
    detect.detect,
    train.train,
    entries.list_entries,
    reproduce.reproduce,
    tables.tables,
    leaderboard.leaderboard,
    compare.compare,
):
    main.add_command(command)
