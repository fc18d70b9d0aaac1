"""From the names in a paper's jobs to images, models and attacks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from rvbench.attacks import attacks
from rvbench.catalogue.detectors import AWARE_ATTACKS
from rvbench.catalogue.methods import loaded_or_pending, named_attack, named_defense, recipe_for, route_settings
from rvbench.catalogue.setup import Setup
from rvbench.core.errors import UserError
from rvbench.core.method import Method
from rvbench.defenses import defenses, recipes
from rvbench.defenses.detectors import detectors
from rvbench.defenses.mae.last_stage import sharing_stages
from rvbench.evaluation.cells import NamedAttack
from rvbench.evaluation.prepared import Conditions
from rvbench.evaluation.scheduler import PendingModel
from rvbench.models.named import NamedModel
from rvbench.papers.experiment import CellSpec, Paper, Scale, load_papers


def methods_of(jobs: Iterable[CellSpec]) -> dict[str, type[Method]]:
    methods: dict[str, type[Method]] = {}
    for job in jobs:
        methods[job.defense] = defenses[job.defense]
        methods |= {job.attack: attacks[job.attack]} if job.attack else {}
        if job.detector:
            methods |= {job.detector: detectors[job.detector]} | {name: attacks[name] for name in AWARE_ATTACKS}
    return methods


@dataclass
class PaperRun:
    paper: Paper
    scale: Scale
    options: Mapping[str, Any]  # those of Setup that no cell decides
    _setups: dict[str, Setup] = field(default_factory=dict)

    @cached_property
    def overrides(self) -> dict[str, dict[str, Any]]:
        """Each method's share of --set. All papers' methods count, so that the same flags suit every table."""
        exhibits = (exhibit for paper in load_papers("all") for exhibit in paper.exhibits.values())
        jobs = (job for exhibit in exhibits for job in exhibit.jobs(self.scale))
        return route_settings(self.scale.settings, methods_of(jobs)) if self.scale.settings else {}

    def settings(self, method: str, job: CellSpec) -> dict[str, Any]:
        own = dict(job.settings) if method == (job.detector or job.defense) else {}
        fixed, typed = {**self.paper.attack_settings.get(method, {}), **own}, self.overrides.get(method, {})
        if clashes := sorted(fixed.keys() & typed.keys()):
            raise UserError(
                f"The experiment of {self.paper.name} itself sets {clashes[0]} of {method}. Leave it out of --set, "
                "or spec that variant with `rvbench run`."
            )
        return fixed | typed

    def check(self, jobs: Iterable[CellSpec]) -> None:
        for job in jobs:
            for name, method in methods_of([job]).items():
                method.create(self.scale.profile, **self.settings(name, job))

    def setup(self, job: CellSpec) -> Setup:
        if job.dataset not in self._setups:
            self._setups[job.dataset] = Setup(dataset=job.dataset, profile=self.scale.profile, **self.options)
        return self._setups[job.dataset]

    def conditions(self, job: CellSpec, most: int | None = None) -> Conditions:
        setup, n = self.setup(job), min(self.scale.n, most or self.scale.n)
        conditions, test = setup.conditions({self.scale.profile: n}), setup.data.test
        if n > len(test):
            raise UserError(f"{job.dataset} has {len(test)} test images, not {n}. Lower --n.")
        if not self.paper.random_images:
            return conditions
        rows = torch.randperm(len(test), generator=torch.Generator().manual_seed(0))[:n]
        return replace(conditions, images=test.subset(rows))

    def attack(self, job: CellSpec) -> NamedAttack:
        return named_attack(job.attack, self.scale.profile, self.settings(job.attack, job))

    def recipe(self, job: CellSpec) -> recipes.Recipe:
        data, profile = self.setup(job).data, self.scale.profile
        recipe = recipe_for(job.defense, data, profile, self.settings(job.defense, job))
        return sharing_stages(recipe, defenses[job.defense].create(profile, data.family))

    def model(self, job: CellSpec) -> NamedModel | PendingModel:
        setup = self.setup(job)
        named = partial(named_defense, dataset=setup.data, profile=self.scale.profile)
        return named(self.trained(job)) if setup.no_train else loaded_or_pending(job.defense, self.recipe(job), named)

    def trained(self, job: CellSpec) -> recipes.Trained:
        setup = self.setup(job)
        return recipes.obtain(self.recipe(job), setup.torch_device, train=not setup.no_train)

    def detection_setup(self, job: CellSpec, attack_names: Sequence[str] = ()) -> Setup:
        methods = job.defense, job.detector, *attack_names
        settings = {f"{name}.{key}": value for name in methods for key, value in self.settings(name, job).items()}
        scale = {"dataset": job.dataset, "profile": self.scale.profile, "n": len(self.conditions(job).images)}
        return Setup(**{**self.options, **scale, "settings": settings})
