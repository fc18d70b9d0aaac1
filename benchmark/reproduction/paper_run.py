"""From the names in a paper's jobs to images, models and attacks."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from rvbench.attacks import Attack, attacks
from rvbench.catalogue.detectors import AWARE_ATTACKS, guard_model
from rvbench.catalogue.methods import named_defense, recipe_for, route_settings
from rvbench.catalogue.setup import Setup
from rvbench.core.errors import UserError
from rvbench.core.method import Method
from rvbench.defenses import defenses, recipes
from rvbench.defenses.detectors import detectors
from rvbench.defenses.mae.last_stage import sharing_stages
from rvbench.evaluation.engine.models import Model
from rvbench.evaluation.measures.attack import NamedAttack
from rvbench.evaluation.prepared import Conditions
from rvbench.options import Options
from rvbench.papers.cells import CellSpec, Scale, spaced_rows
from rvbench.papers.experiment import Paper, load_papers
from rvbench.records.summaries import labelled
from rvbench.reproduction import controls


def job_label(job: CellSpec) -> str:
    method = labelled(job.detector or job.defense, dict(job.settings) | ({"view": job.view} if job.view else {}))
    return f"{method} on {job.dataset}" + f", examples from {job.source}" * bool(job.source)


def _attack_type(name: str) -> type[Attack]:
    return controls.ATTACKS.get(name) or attacks[name]


def _start(job: CellSpec) -> CellSpec | None:
    """Where a cell's setting `pretrained` names a defense, it stands for that one's weights at the same scale."""
    name = dict(job.settings).get("pretrained")
    return replace(job, defense=name, settings=(), view="", source="") if name and defenses.knows(name) else None


def methods_of(jobs: Iterable[CellSpec]) -> dict[str, type[Method]]:
    methods: dict[str, type[Method]] = {}
    for job in jobs:
        methods |= {name: defenses[name] for name in (job.defense, job.source, (_start(job) or job).defense) if name}
        methods |= {job.attack: _attack_type(job.attack)} if job.attack else {}
        if job.detector:
            methods |= {job.detector: detectors[job.detector]} | {name: attacks[name] for name in AWARE_ATTACKS}
    return methods


@dataclass
class PaperRun:
    paper: Paper
    scale: Scale
    options: Options  # those that no cell decides count
    _setups: dict[str, Setup] = field(default_factory=dict)

    @cached_property
    def overrides(self) -> dict[str, dict[str, Any]]:
        """Each method's share of --set. All papers' methods count, so that the same flags suit every table."""
        exhibits = (exhibit for paper in load_papers("all") for exhibit in paper.exhibits.values())
        jobs = (job for exhibit in exhibits for job in exhibit.jobs(self.scale))
        return route_settings(self.scale.settings, methods_of(jobs)) if self.scale.settings else {}

    def settings(self, method: str, job: CellSpec) -> dict[str, Any]:
        own = dict(job.settings) if method == (job.detector or job.defense) else {}
        if _start(job):
            own.pop("pretrained", None)  # see `_with_start`
        own |= dict(job.attack_settings) if method == job.attack else {}
        fixed, typed = {**self.paper.attack_settings.get(method, {}), **own}, self.overrides.get(method, {})
        if clashes := sorted(fixed.keys() & typed.keys()):
            raise UserError(
                f"The experiment of {self.paper.name} itself sets {clashes[0]} of {method}. Leave it out of --set, "
                "or measure that variant with `rvbench run`."
            )
        return fixed | typed

    def check(self, jobs: Iterable[CellSpec]) -> None:
        for job in jobs:
            for name, method in methods_of([job]).items():
                method.create(self.scale.profile, **self.settings(name, job))

    def method(self, job: CellSpec) -> Method:
        """The job's detector, or else its defense."""
        name, family = job.detector or job.defense, self.setup(job).data.family
        return methods_of([job])[name].create(self.scale.profile, family, **self._with_start(name, job))

    def _with_start(self, method: str, job: CellSpec) -> dict[str, Any]:
        """The settings, with the weights that the job starts from. A dry run may lack those."""
        recipe = self.recipe(earlier) if (earlier := _start(job)) else None
        if not recipe or not (file := recipe.existing_file()):
            return self.settings(method, job)
        start = file.name if file == recipe.shipped_path else str(file)
        return self.settings(method, job) | {"pretrained": start, "pretrained_hash": ""}

    def setup(self, job: CellSpec) -> Setup:
        if job.dataset not in self._setups:
            scale: Options = {"dataset": job.dataset, "profile": self.scale.profile, "n": None, "settings": {}}
            self._setups[job.dataset] = Setup(**self.options | scale)
        return self._setups[job.dataset]

    def conditions(self, job: CellSpec, most: int | None = None) -> Conditions:
        """An attack with fewer images gets some of the scale's, so that its points can join the worst case."""
        setup, usual = self.setup(job), min(self.scale.n, most or self.scale.n)
        test, count = setup.data.test, self.paper.image_count(self.scale, job)
        if usual > len(test):
            raise UserError(f"{job.dataset} has {len(test)} test images, not {usual}. Lower --n.")
        count = min(count, most or count, len(test))
        n = max(count, usual) if job.kind == "robust" else count
        conditions = setup.conditions({self.scale.profile: n})
        if self.paper.random_images:
            rows = torch.randperm(len(test), generator=torch.Generator().manual_seed(0))[:n]
            conditions = replace(conditions, images=test.subset(rows))
        if count == n:
            return conditions
        return replace(conditions, images=conditions.images.subset(torch.tensor(spaced_rows(count, n))))

    def attack(self, job: CellSpec, name: str = "") -> NamedAttack:
        create = partial(_attack_type(name := name or job.attack).create, self.scale.profile)
        attack = create(**self.settings(name, job))
        return NamedAttack(name, attack, attack.changes_from(create()))

    def recipe(self, job: CellSpec) -> recipes.Recipe:
        data, profile = self.setup(job).data, self.scale.profile
        recipe = recipe_for(job.defense, data, profile, self._with_start(job.defense, job))
        return sharing_stages(recipe, defenses[job.defense].create(profile, data.family))

    def model(self, job: CellSpec) -> Model:
        setup = self.setup(job)
        named = partial(named_defense, dataset=setup.data, profile=self.scale.profile)
        bare = replace(job, detector="", settings=()) if job.detector else replace(job, view="", source="")
        base = self.model(start) if (start := _start(job)) else None
        return Model(job.defense, lambda: setup.weights(self.recipe(job), named), base, job_label(bare))

    def guard(self, job: CellSpec) -> Model:
        guard = guard_model(self.setup(job), self.model(job), job.detector, self.settings(job.detector, job))
        guard.label = job_label(job)
        return guard

    def trained(self, job: CellSpec) -> recipes.Trained:
        """A copy of its own, on the CPU, once the job's `model` has ended."""
        return recipes.obtain(self.recipe(job), self.setup(job).device, train=False)
