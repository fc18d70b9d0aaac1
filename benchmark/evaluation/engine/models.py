"""The tasks that every measurement waits for: a model with its weights, and that model made ready for its images."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch

from rvbench.attacks.ascent import expected_loss, input_gradient
from rvbench.attacks.gradients.safe_backward import gradient_errors
from rvbench.core.devices import is_out_of_memory
from rvbench.core.errors import UserError
from rvbench.core.files import atomic_write
from rvbench.core.precision import true_float32
from rvbench.core.progress import say
from rvbench.core.seeds import seeded
from rvbench.core.target import Ledger, Target
from rvbench.defenses import defenses, recipes
from rvbench.defenses.training.data import Split
from rvbench.evaluation.engine.loop import Engine
from rvbench.evaluation.engine.task import Job, Steps, Task
from rvbench.evaluation.prepared import Conditions, PreparedModel, prepare
from rvbench.evaluation.shards import within_memory
from rvbench.execution.pool import OnPass
from rvbench.models.named import NamedModel
from rvbench.records.schema import PlannedJob


class Weights(NamedTuple):
    """A model whose weights may have to be trained."""

    recipe: recipes.BaseRecipe
    named: Callable[[Any], NamedModel]  # from what the recipe loads
    device: torch.device
    may_train: bool


@dataclass(eq=False)
class Model(Task):
    name: str
    find: Callable[[], NamedModel | Weights]
    base: "Model | None" = None  # `find` is called once this has its weights, as a detector needs its classifier
    label: str = ""  # in messages and in a dry run, where its name does not say enough
    named: NamedModel = field(init=False)
    is_stand_in: bool = False  # in a dry run, `named` is an untrained model that only serves to be timed

    @classmethod
    def of(cls, named: NamedModel, is_stand_in: bool = False) -> "Model":
        model = cls(named.name, lambda: named, is_stand_in=is_stand_in)
        model.named = named
        return model

    def __str__(self) -> str:
        return self.label or self.name

    def steps(self, engine: Engine) -> Steps:
        yield filter(None, [self.base])
        if self.base and self.base.is_stand_in:
            self.named, self.is_stand_in = self.base.named, True
        elif isinstance(found := self.find(), NamedModel):
            self.named = found
        elif loaded := _existing(found):
            self.named = found.named(loaded)
        else:
            recipe = found.recipe
            yield [engine.shared.setdefault(recipe.cached_path, Training(str(self), recipe, found.device))]
            self.is_stand_in = engine.is_dry
            self.named = self._untrained(recipe) if engine.is_dry else found.named(recipe.load(recipe.cached_path))

    def _untrained(self, recipe: recipes.BaseRecipe) -> NamedModel:
        """A detector does not exist before it is fitted, so its classifier stands in for it."""
        if self.base:
            return self.base.named
        assert isinstance(recipe, recipes.Recipe)
        with seeded("plan_work"):
            return NamedModel(self.name, recipe.defense.build(recipe.task), settings={})


def _existing(weights: Weights) -> Any:
    recipe = weights.recipe
    if not weights.may_train:
        return recipes.obtain(recipe, weights.device, train=False)
    try:
        return recipe.load(path) if (path := recipe.existing_file()) else None
    except UserError as error:
        say(f"{error} It will be trained again.")
        return None


@dataclass(eq=False)
class Training(Task):
    label: str
    recipe: recipes.BaseRecipe
    device: torch.device

    def __str__(self) -> str:
        return f"training {self.label}"

    def steps(self, engine: Engine) -> Steps:
        recipe = self.recipe
        if engine.is_dry:
            seconds = recipe.trainer(self.device).estimate_seconds() if isinstance(recipe, recipes.Recipe) else None
            sample = {"dataset": recipe.dataset, "profile": recipe.profile}
            engine.plan.append(planned("train", self.label, sample, 1, 0, seconds))
            return
        images = engine.shared.setdefault(recipe.training_digest, recipe.training_images)
        yield [Job(work=_TrainingWork(recipe.with_images(_sent_apart), images, self.device), save=self._cache)]

    def _cache(self, contents: bytes) -> None:
        path = self.recipe.cached_path
        if not path.exists() or path.read_bytes() != contents:
            with atomic_write(path) as file:
                file.write(contents)


@dataclass(frozen=True)
class _TrainingWork:
    reused: ClassVar[tuple[str, ...]] = ("images",)

    recipe: recipes.BaseRecipe
    images: Callable[[], Split]  # apart from the recipe, so that all trainings on a dataset share one packed copy
    device: torch.device

    def __call__(self, on_pass: OnPass) -> bytes:
        """The weight file. Checkpoints stay in the cache of the machine that trains."""
        recipe = self.recipe.with_images(self.images)
        if isinstance(recipe, recipes.Recipe) and recipe.name not in defenses.names():
            defenses.register(recipe.name)(type(recipe.defense))  # a plug-in that this worker has only been sent
        try:
            recipes.obtain(recipe, self.device)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError("Out of memory. Lower its batch size with --set, or use another --device.") from None
        return (recipe.cached_path if recipe.cached_path.exists() else recipe.shipped_path).read_bytes()


def _sent_apart() -> Split:
    raise RuntimeError("The images of this recipe are sent apart from it.")


@dataclass(eq=False)
class Subject(Task):
    """A model with the images as it needs them."""

    model: Model
    conditions: Conditions
    class_names: list[str] = field(default_factory=list)
    check: Callable[[PreparedModel], None] = lambda _: None  # may refuse the model before any work on it
    prepared: PreparedModel = field(init=False)

    def __str__(self) -> str:
        return self.model.name

    def steps(self, engine: Engine) -> Steps:
        yield [self.model]
        self.prepared = engine.held.enter_context(prepare(self.model.named, self.conditions))
        self.check(self.prepared)

    @property
    def target(self) -> Target:
        return self.prepared.target

    def names(self) -> Any:
        """The fields by which a record names the model and its images."""
        return self.model.named.names() | self.conditions.fields()

    @cached_property
    def seconds_per_pass(self) -> float:
        """Of one image forwards and backwards. The first round warms up."""

        def timed() -> float:
            target, device = replace(self.target, ledger=Ledger()), self.conditions.device
            x, y = (tensor.to(device) for tensor in self.conditions.images[: target.batch_size])
            for _ in range(2):
                started = time.perf_counter()
                with seeded("plan_work"), true_float32(device), gradient_errors(ignored=target.gradient_fails):
                    input_gradient(expected_loss(target, y), x)[0].sum().item()
            return (time.perf_counter() - started) / len(x)

        return within_memory(timed, self.target)


def planned(job: str, name: str, fields: Any, jobs: int, done: int, seconds: float | None) -> PlannedJob:
    """A row of a dry run. `fields` names the images, and any attack or threat."""
    counts = {"jobs": jobs, "jobs_done": done, "estimated_seconds": seconds}
    row: Any = {"job": job, "defense": name, "attack": None, "norm": None, "eps": None} | fields | counts
    return row
