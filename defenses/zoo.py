"""Finds the weights of a defense among the shipped and the cached ones, or trains them."""

import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import nn
from tqdm import tqdm

from rvbench.core.errors import UserError
from rvbench.core.files import cache_folder
from rvbench.core.keys import digest
from rvbench.core.progress import say
from rvbench.core.seeds import seeded
from rvbench.defenses.base import Defense, defenses
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.trainer import Trainer
from rvbench.defenses.weight_files import read_weights, write_weights

SHIPPED = Path(__file__).with_name("shipped")


@dataclass(frozen=True)
class Trained:
    model: nn.Module
    defense: Defense
    description: dict[str, Any]
    path: Path


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that decides a defense's weights."""

    name: str
    defense: Defense
    task: Task
    training_digest: str
    dataset: str
    profile: str
    training_images: Callable[[], Split] = field(compare=False)
    test_accuracy: Callable[[nn.Module], dict[str, Any]] = field(compare=False)  # recorded, never used to choose

    @property
    def key(self) -> str:
        # Only changed settings count, so that a release which adds a setting still finds older weights.
        defaults = {name: setting.default for name, setting in self.defense.__dataclass_fields__.items()}
        changed = {name: value for name, value in self.defense.settings().items() if value != defaults[name]}
        return digest(self.name, self.defense.version, changed, asdict(self.task), self.training_digest)[:16]

    @property
    def cached_path(self) -> Path:
        return cache_folder() / "weights" / f"{self.name}-{self.key}.safetensors"

    def existing_file(self) -> Path | None:
        """Shipped weights come first, so that a figure does not depend on what a cache happens to hold."""
        return next((path for path in (SHIPPED / self.cached_path.name, self.cached_path) if path.exists()), None)

    def trainer(self, device: torch.device) -> Trainer:
        return Trainer(self.defense, self.task, self.training_images(), self.cached_path.with_suffix(""), device)


def load(path: Path) -> Trained:
    """A defense from its weight file, which names the method and its settings."""
    tensors, description = read_weights(path)
    defense = defenses[description["defense"]](**description["settings"])
    with seeded("load"):  # building draws initial weights, which must not disturb the caller's generator
        model = defense.build(Task(**description["task"]))
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise UserError(f"{path} does not fit the defense {description['defense']}: {error}") from None
    return Trained(model.eval().requires_grad_(False), defense, description, path)


def obtain(recipe: Recipe, device: torch.device, *, train: bool = True, retrain: bool = False) -> Trained:
    """Existing weights, or new ones. Two commands that need the same weights train them once."""
    if not retrain and (found := _find_intact(recipe, train)):
        return found
    if not train:
        raise UserError(
            f"There are no weights of {recipe.name} for {recipe.dataset} at profile {recipe.profile} with these "
            f"settings. Leave out --no-train, or run `rvbench train --defense {recipe.name}` with the same flags."
        )
    try:
        recipe.cached_path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(recipe.cached_path.with_suffix(".lock"))
        lock.acquire(blocking=False)
    except Timeout:
        say(f"Another command is training {recipe.name}; waiting for it.")
        lock.acquire()
    except OSError as error:
        raise UserError(f"Cannot write to {cache_folder()}: {error.strerror}. Set RVBENCH_CACHE.") from None
    try:
        return (None if retrain else _find_intact(recipe, train, quiet=True)) or _train(recipe, device)
    finally:
        lock.release()


def _find_intact(recipe: Recipe, may_train: bool, *, quiet: bool = False) -> Trained | None:
    try:
        return load(path) if (path := recipe.existing_file()) else None
    except UserError as error:
        if not may_train:
            raise
        if not quiet:
            say(f"{error} Training it again.")
        return None


def _train(recipe: Recipe, device: torch.device) -> Trained:
    estimate = tqdm.format_interval(recipe.trainer(device).estimate_seconds())
    say(f"Training {recipe.name} on {recipe.dataset}, profile {recipe.profile}: about {estimate} on {device}.")
    trainer, started = recipe.trainer(device), time.perf_counter()
    model = trainer.train(recipe.name)
    description = {
        "defense": recipe.name,
        "settings": recipe.defense.settings(),
        "task": asdict(recipe.task),
        "dataset": recipe.dataset,
        "profile": recipe.profile,
        "training_data_sha256": recipe.training_digest,
        "history": trainer.position.history,
        "seconds": round(time.perf_counter() - started, 1),
        "versions": {package: version(package) for package in ("rvbench", "torch")},
        **recipe.test_accuracy(model),
    }
    write_weights(recipe.cached_path, model, description)
    shutil.rmtree(trainer.workshop.folder, ignore_errors=True)
    return load(recipe.cached_path)
