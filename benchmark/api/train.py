import shutil
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from rvbench.api.keywords import public
from rvbench.catalogue.methods import named_defense, recipe_for
from rvbench.catalogue.setup import Setup
from rvbench.catalogue.subjects import defense_models
from rvbench.core.distributed import from_first, joined, rank
from rvbench.core.errors import UserError
from rvbench.core.outputs import require_replaceable, write_output
from rvbench.core.progress import show_progress
from rvbench.defenses import recipes
from rvbench.defenses.training.tensorboard import HistoryWriter
from rvbench.options import Location, Options
from rvbench.records.schema import TrainingRecord


@public("defense")
def train(options: Options) -> list[TrainingRecord]:
    """Train what has no weights yet, or everything with `force`."""
    flags = {"train_seed": options["seed"], "batch_size": options["batch_size"]}
    settings = {name: value for name, value in flags.items() if value} | dict(options["settings"])
    setup, output = Setup(**options | {"settings": settings}), options["output"]
    if not setup.defenses:
        raise UserError("Nothing to train. Give --defense NAME; see `rvbench list defenses`.")
    setup.announce(setup.data)
    wanted = [recipe_for(name, setup.data, setup.profile, values) for name, values in setup.methods.defenses.items()]
    for recipe in wanted:
        if copy := _copy_of(recipe.cached_path, output):
            require_replaceable(copy)
    records = []
    with joined(setup.device) as device:
        for recipe in wanted:
            if from_first(recipe.key) != recipe.key:
                raise UserError("The machines differ in their training images or settings. Give all the same.")
            if rank():
                show_progress(False)
                recipe.trainer(device).follow()
            else:
                records.append(_obtain(recipe, setup, device, options["force"], output))
                from_first(None)
        return from_first(records)


def _copy_of(weights: Path, output: Location | None) -> Path | None:
    """None where no copy is wanted, or the weights are in that folder already."""
    folder = Path(output).expanduser() if output else weights.parent
    return None if folder.resolve() == weights.parent.resolve() else folder / weights.name


def _obtain(
    recipe: recipes.Recipe, setup: Setup, device: torch.device, force: bool, output: Location | None
) -> TrainingRecord:
    existed = not force and recipe.existing_file() is not None
    with ExitStack() as stack:
        if folder := setup.options["tensorboard"]:
            writer = stack.enter_context(closing(HistoryWriter(Path(folder).expanduser() / recipe.cached_path.stem)))
            recipe = replace(recipe, on_epoch=writer)
        trained = recipes.obtain(recipe, device, retrain=force)
        if recipe.on_epoch:  # weights that existed have their history too
            recipe.on_epoch(trained.description["history"])
    path = _copy_of(trained.path, output) or trained.path
    if path != trained.path:
        with trained.path.open("rb") as original, write_output(path) as copy:
            shutil.copyfileobj(original, copy)
    described = trained.description
    return named_defense(trained, setup.data, setup.profile).names() | {
        "dataset": setup.data.name,
        "profile": setup.profile,
        "seed": trained.defense.train_seed,
        "n": described["n"],
        "clean_accuracy": described["clean_accuracy"],
        "clean_ci95": described["clean_ci95"],
        "seconds": described["seconds"],
        "weights": str(path),
        "cached": existed,
    }


@public("name")
def load_defense(options: Options) -> nn.Module:
    """A trained defense in evaluation mode, on the CPU. Missing weights are trained unless `no_train` is set."""
    setup = Setup(**options | {"defense": options["name"]})
    return setup.loaded(defense_models(setup)).model
