"""A training as a job that any worker can run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from rvbench.core.files import atomic_write
from rvbench.defenses import defenses, recipes
from rvbench.defenses.training.data import Split
from rvbench.execution.pool import Job, OnPass


@dataclass(frozen=True)
class Training:
    recipe: recipes.BaseRecipe
    images: Callable[[], Split]  # apart from the recipe, so that all trainings on a dataset share one packed copy
    device: torch.device


def training_job(
    recipe: recipes.BaseRecipe,
    images: Callable[[], Split],
    device: torch.device,
    ended: Callable[[Exception | None], object],
) -> Job:
    return Job(
        function=_train,
        work=Training(recipe.with_images(_sent_apart), images, device),
        reused=("images",),
        keep=partial(_cache, recipe.cached_path),
        then=lambda _: ended(None),
        failed=ended,
    )


def _sent_apart() -> Split:
    raise RuntimeError("The images of this recipe are in its Training.")


def _train(work: Training, _: OnPass) -> bytes:
    """The weight file. Checkpoints stay in the cache of the machine that trains."""
    recipe = work.recipe.with_images(work.images)
    if isinstance(recipe, recipes.Recipe) and recipe.name not in defenses.names():
        defenses.register(recipe.name)(type(recipe.defense))  # a plug-in that this worker has only been sent
    recipes.obtain(recipe, work.device)
    return (recipe.cached_path if recipe.cached_path.exists() else recipe.shipped_path).read_bytes()


def _cache(path: Path, contents: bytes) -> None:
    if not path.exists() or path.read_bytes() != contents:
        with atomic_write(path) as file:
            file.write(contents)
