"""Finds the weights of a defense or a detector among the shipped and the cached ones, or trains them."""

import copy
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import torch
from filelock import FileLock, Timeout
from torch import nn
from tqdm import tqdm

from rvbench.core.code_digest import code_digests
from rvbench.core.errors import UserError
from rvbench.core.files import cache_folder
from rvbench.core.keys import digest
from rvbench.core.method import Method
from rvbench.core.privacy import is_cut, without_paths
from rvbench.core.progress import say, warn
from rvbench.core.seeds import seeded
from rvbench.defenses.base import Defense, defenses
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.trainer import Trainer
from rvbench.defenses.weight_files import read_weights, shipped_file, write_weights

Loaded = TypeVar("Loaded")


@dataclass(frozen=True)
class Trained:
    model: nn.Module
    defense: Defense
    description: dict[str, Any]
    path: Path


@dataclass(frozen=True, kw_only=True)
class BaseRecipe(Generic[Loaded]):
    """Everything that decides a weight file, and how to make and read it."""

    name: str
    task: Task
    training_digest: str
    dataset: str
    profile: str
    training_images: Callable[[], Split] = field(compare=False)

    @cached_property
    def key(self) -> str:
        raise NotImplementedError

    @property
    def cure(self) -> str:
        """What to do about weights that are missing under --no-train."""
        return "Leave out --no-train."

    def load(self, path: Path) -> Loaded:
        raise NotImplementedError

    def make(self, device: torch.device) -> Loaded:
        """Write the file at `cached_path`, and load it."""
        raise NotImplementedError

    @property
    def cached_path(self) -> Path:
        return cache_folder() / "weights" / f"{self.name}-{self.key}.safetensors"

    @property
    def shipped_path(self) -> Path:
        return shipped_file(self.cached_path.name)

    def existing_file(self) -> Path | None:
        """Shipped weights come first, so that a figure does not depend on what a cache happens to hold."""
        return next((path for path in (self.shipped_path, self.cached_path) if path.exists()), None)

    def with_images(self, training_images: Callable[[], Split]) -> Self:
        """A copy that keeps the key, since a plug-in's globals may differ on the worker that trains it."""
        recipe = copy.copy(self)
        vars(recipe).update(key=self.key, training_images=training_images)
        return recipe

    def say_why_not_cached(self, method: Method) -> None:
        others = sorted(self.cached_path.parent.glob(f"{self.name}-*.safetensors"))
        if others and self.cached_path not in others and code_digests(method):
            warn(f"The cached weights of {self.name}, such as {others[0]}, are of other code, settings or images.")

    def trainer_of(self, defense: Defense, device: torch.device) -> Trainer:
        return Trainer(defense, self.task, self.training_images(), self.cached_path.with_suffix(""), device)

    def announce(self, trainer: Trainer) -> None:
        """Say how long training will take. It spoils the trainer's weights."""
        estimate = tqdm.format_interval(trainer.estimate_seconds())
        say(f"Training {self.name} on {self.dataset}, profile {self.profile}: about {estimate} on {trainer.device}.")

    def write(self, model: nn.Module, description: dict[str, Any]) -> None:
        """Cache the finished weights, and drop the checkpoints that led to them."""
        origin = {
            "task": asdict(self.task),
            "dataset": self.dataset,
            "profile": self.profile,
            "training_data_sha256": self.training_digest,
            "versions": {package: version(package) for package in ("rvbench", "torch")},
        }
        write_weights(self.cached_path, model, description | origin)
        shutil.rmtree(self.cached_path.with_suffix(""), ignore_errors=True)


@dataclass(frozen=True, kw_only=True)
class Recipe(BaseRecipe[Trained]):
    """The recipe of a defense."""

    defense: Defense
    test_accuracy: Callable[[nn.Module], dict[str, Any]] = field(compare=False)  # recorded, never used to choose
    command: str = field(default="`rvbench train`", compare=False)  # the one that trains it
    on_epoch: Callable[[list[dict[str, Any]]], None] | None = field(default=None, compare=False)

    @cached_property
    def key(self) -> str:
        method = self.name, self.defense.version, weight_settings(self.defense)
        return digest(*method, asdict(self.task), self.training_digest, *code_digests(self.defense))[:16]

    @property
    def cure(self) -> str:
        return f"Leave out --no-train, or first run {self.command}."

    def trainer(self, device: torch.device) -> Trainer:
        return self.trainer_of(self.defense, device)

    def load(self, path: Path) -> Trained:
        return load(path, self.defense.settings())

    def make(self, device: torch.device) -> Trained:
        self.say_why_not_cached(self.defense)
        self.announce(self.trainer(device))
        trainer = self.trainer(device)
        trainer.on_epoch = self.on_epoch
        model = trainer.train(self.name)
        description = {
            "defense": self.name,
            "settings": self.defense.settings(),
            "history": trainer.position.history,
            "seconds": round(trainer.seconds, 1),
            **self.test_accuracy(model),
        }
        self.write(model, description)
        return self.load(self.cached_path)


def weight_settings(method: Method) -> dict[str, Any]:
    """The settings that enter the key of a weight file.

    Those of a built-in method do so only where they differ from their defaults, so that a release which adds a setting
    still finds older weights. A plug-in's defaults may be edited at any time, so they count too.
    """
    defaults = {name: setting.default for name, setting in method.__dataclass_fields__.items()}
    changed = {name: value for name, value in method.settings().items() if value != defaults[name]}
    if code_digests(method):
        changed = method.keyed_settings()
    return {name: value for name, value in changed.items() if name not in method.ignored_by_weights}


def load(path: Path, given: Mapping[str, Any] | None = None) -> Trained:
    """A defense from its weight file, which names the method and its settings.

    A file may be shared, so the paths among its settings are cut. The `given` settings can make those whole again.
    """
    tensors, description = read_weights(path)
    if "detector" in description:
        raise UserError(f"{path} holds the detector {description['detector']}, not a defense. See `rvbench detect`.")
    stored = description["settings"]
    cut = [name for name, value in stored.items() if is_cut(value)]
    whole = {name: given[name] for name in cut if given and without_paths(given.get(name)) == stored[name]}
    try:
        defense = defenses[description["defense"]](**stored | whole)
        with seeded("load"):  # building draws initial weights, which must not disturb the caller's generator
            model = defense.build(Task(**description["task"]))
    except Exception as error:  # a plug-in can raise anything
        if not (lost := [name for name in cut if name not in whole]):
            raise
        raise UserError(
            f"{description['defense']} cannot be built ({error}). {path} keeps only the end of the path in its setting "
            f"{lost[0]}, so give all of it with --set {lost[0]}=PATH."
        ) from error
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise UserError(f"{path} does not fit the defense {description['defense']}: {error}") from None
    return Trained(model.eval().requires_grad_(False), defense, description, path)


def obtain(recipe: BaseRecipe[Loaded], device: torch.device, *, train: bool = True, retrain: bool = False) -> Loaded:
    """Existing weights, or new ones. Two commands that need the same weights train them once."""
    if not retrain and (found := _find_intact(recipe, train)):
        return found
    if not train:
        raise UserError(
            f"There are no weights of {recipe.name} for {recipe.dataset} at profile {recipe.profile} with these "
            f"settings. {recipe.cure}"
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
        return (None if retrain else _find_intact(recipe, train, quiet=True)) or recipe.make(device)
    finally:
        lock.release()


def _find_intact(recipe: BaseRecipe[Loaded], may_train: bool, *, quiet: bool = False) -> Loaded | None:
    try:
        return recipe.load(path) if (path := recipe.existing_file()) else None
    except UserError as error:
        if not may_train:
            raise
        if not quiet:
            say(f"{error} Training it again.")
        return None
