"""Flags that several commands share."""

from collections.abc import Callable
from typing import Any

import click

from rvbench.cli.config import config_option
from rvbench.core.errors import UserError

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def key_values(ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    pairs = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise UserError(f"{parameter.opts[0]} takes KEY=VALUE, not {text!r}.")
        pairs[key.strip()] = value.strip()
    return pairs


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


json_option = click.option("--json", "as_json", is_flag=True, help="Print records as JSON.")

format_option = click.option(
    "--format", "table_format", type=click.Choice(["markdown", "latex", "csv"]), default="markdown", help="Of tables."
)

results_option = click.option(
    "--results",
    envvar="RVBENCH_RESULTS",
    default="rvbench-results",
    metavar="DIR",
    help="The result store. [default: $RVBENCH_RESULTS or rvbench-results]",
)

setup_options = together(
    click.option(
        "--dataset",
        metavar="NAME|PATH",
        help="A name, an .npz, class folders, a CSV or a list of files. [default: fashion-mini]",
    ),
    click.option("--data-dir", metavar="DIR", help="Where named datasets or listed files are. [$RVBENCH_DATA]"),
    click.option(
        "--resize",
        metavar="SIDE[:CROP]|model",
        help="Scale image files' shorter side and crop the centre, like 256:224, or as the model was trained.",
    ),
    click.option("--classes", metavar="FILE", help="The names of the model's outputs in order: text or JSON."),
    click.option(
        "--profile", metavar="quick|small|medium|gpu|paper", help="[default: quick on fashion-mini, else small]"
    ),
    click.option("--seed", type=int, help="[default: 0]"),
    click.option("--device", metavar="DEVICE", help="auto, cpu, cuda, cuda:1 or mps. [default: auto]"),
    click.option("--batch-size", type=int, help="Images a pass."),
    click.option(
        "--set", "settings", multiple=True, callback=key_values, metavar="[NAME.]KEY=VALUE", help="A method's setting."
    ),
    config_option,
    json_option,
)


def plot_option(shows: str) -> Decorator:
    return click.option("--plot", metavar="FILE.pdf|png", help=f"Draw {shows}.")


sample_options = together(
    click.option("--name", multiple=True, metavar="TEXT", help="For rows and legends; one for each model."),
    format_option,
    click.option("--n", type=int, help="Test images. [default: from the profile]"),
    click.option("--no-train", is_flag=True, help="Refuse to train missing weights."),
    results_option,
    setup_options,
)

evaluation_options = together(
    click.option(
        "--eps", multiple=True, metavar="RADII", help="Like 8/255,0.1. [default: 8/255; 0.5 in l2, 12 in l1, 10 in l0]"
    ),
    click.option("--norm", metavar="linf|l2|l1|l0", help="[default: linf]"),
    sample_options,
)

worker_options = together(
    click.option("--workers", type=int, metavar="N", help="Run jobs on N local processes."),
    click.option("--ray-address", metavar="HOST:PORT", help="Run jobs on this Ray cluster."),
)

dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Print the plan and a time estimate; run and download nothing."
)

model_options = together(
    click.option(
        "--model",
        multiple=True,
        metavar="SPEC",
        help="FILE.py:NAME, module:NAME, timm:NAME, hf:NAME or robustbench:NAME.",
    ),
    click.option(
        "--model-arg", "model_args", multiple=True, callback=key_values, metavar="KEY=VALUE", help="For its builder."
    ),
    click.option("--weights", multiple=True, metavar="FILE", help="For --model, or a file from `rvbench train`."),
    click.option("--mean", metavar="R,G,B", help="Normalisation that the model does not do itself."),
    click.option("--std", metavar="R,G,B"),
    click.option("--allow-low-accuracy", is_flag=True, help="Accept a model near guessing, or below its checkpoint."),
)


paper_options = together(
    click.argument("paper", metavar="mae|acn|all"),
    click.option("--table", multiple=True, metavar="NUMBERS", help="Only these tables, like 2,4a."),
    click.option("--n", type=int, help="Test images. [default: from the paper and the profile]"),
    click.option(
        "--set",
        "settings",
        multiple=True,
        callback=key_values,
        metavar="[NAME.]KEY=VALUE",
        help="Makes it all a variant.",
    ),
    format_option,
)


reading_options = together(
    click.option("--dataset", metavar="NAME", help="Only this dataset."),
    click.option("--norm", metavar="linf|l2|l1|l0", help="Only this norm."),
    click.option("--eps", metavar="RADIUS", help="Only this radius."),
    results_option,
    format_option,
    json_option,
)
