"""Training jobs and evaluation jobs, each handed out as soon as what it needs is there."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from rvbench.core.progress import progress_bar
from rvbench.defenses import recipes
from rvbench.defenses.training.data import Split
from rvbench.evaluation.failures import Failure
from rvbench.evaluation.prepared import Conditions, PreparedModel, prepare
from rvbench.evaluation.training_job import training_job
from rvbench.execution.pool import Job
from rvbench.execution.workers import Workers
from rvbench.models.named import NamedModel
from rvbench.records.store import Store


@dataclass(frozen=True)
class PendingModel:
    """A model whose weights the scheduler has yet to make."""

    name: str
    recipe: recipes.BaseRecipe
    finish: Callable[
        [Any], "NamedModel | PendingModel"
    ]  # from what the recipe loads; a detector needs a second training


@dataclass
class Scheduler(ExitStack):
    """Use it in a `with` block: add the work, then call `run`. Models are handed back when the block ends."""

    store: Store
    workers: Workers
    _trainings: dict[Path, list[Callable[[Exception | None], object]]] = field(default_factory=dict)
    _training_sets: dict[str, Callable[[], Split]] = field(default_factory=dict)  # by digest
    _expected_passes: int = 0
    _bar: tqdm | None = None

    def __post_init__(self) -> None:
        super().__init__()
        self._pool, self._counting = self.workers.pool(), threading.Lock()

    def __exit__(self, *error: Any) -> Any:
        try:
            self._pool.close()
        finally:
            if self._bar is not None:
                self._bar.close()
            super().__exit__(*error)

    def run(self) -> None:
        if self._pool.has_work:  # a read-only store may still answer
            self.store.require_writable()
        self._pool.drain()

    def enter(self, named: NamedModel, conditions: Conditions) -> PreparedModel:
        return self.enter_context(prepare(named, conditions))

    def once_trained(
        self,
        named: NamedModel | PendingModel,
        device: torch.device,
        then: Callable[[NamedModel], object],
        failures: list[Failure],
    ) -> None:
        """Call `then` with the model, now or after its training. Models with one recipe share one training."""

        def follow(error: Exception | None) -> None:
            try:
                if error:
                    failures.append(Failure(f"training {named.name}", error))
                elif isinstance(named, NamedModel):
                    then(named)
                else:
                    trained = named.recipe.load(named.recipe.cached_path)
                    self.once_trained(named.finish(trained), device, then, failures)
            except Exception as raised:  # a user's model can raise anything
                failures.append(Failure(named.name, raised))

        if isinstance(named, NamedModel):
            follow(None)
            return
        path = named.recipe.cached_path

        def ended(error: Exception | None) -> None:
            for follower in self._trainings.pop(path):
                follower(error)

        if path not in self._trainings:
            images = self._training_sets.setdefault(named.recipe.training_digest, named.recipe.training_images)
            self._pool.submit(training_job(named.recipe, images, device, ended))
        self._trainings.setdefault(path, []).append(follow)

    def expect(self, passes: int) -> None:
        """Add work to the progress bar before its jobs are known, or take it off again."""
        self._expected_passes += passes

    def submit(self, label: str, passes: int, job: Job) -> None:
        """An evaluation job, which moves the progress bar by `passes` in all."""
        self.expect(passes)
        left = passes

        def advance(made: int) -> None:
            nonlocal left
            with self._counting:
                if self._bar is None:
                    self._bar = progress_bar(label, max(1, self._expected_passes))
                made = min(made, left)
                left -= made
                self._bar.total = max(1, self._expected_passes)
                self._bar.set_description_str(label, refresh=False)
                self._bar.update(made)

        def ended(outcome: Any) -> None:
            advance(passes)
            (job.failed if isinstance(outcome, Exception) else job.then)(outcome)

        self._pool.submit(replace(job, on_pass=advance, then=ended, failed=ended))
