"""A model made ready for one set of images: inspected, identified and scored when clean."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib.metadata import version
from importlib.util import find_spec

import torch

from rvbench.core.devices import gibibytes
from rvbench.core.errors import Finding, UserError
from rvbench.core.fingerprint import tensor_digest
from rvbench.core.keys import digest
from rvbench.core.precision import true_float32
from rvbench.core.seeds import seeded
from rvbench.core.target import Target
from rvbench.data.images import Images
from rvbench.evaluation.eight_bit import require_eight_bit
from rvbench.evaluation.freshness import made_with
from rvbench.evaluation.goals import ORDINARY, Goal
from rvbench.evaluation.inspection import accuracy_findings, inspect_model
from rvbench.evaluation.labels import require_all_classes
from rvbench.evaluation.shards import clean_outcomes, hardware, within_memory
from rvbench.evaluation.targeted import wanted_classes
from rvbench.models.behaviour import observe, probe_points
from rvbench.models.description import description_of
from rvbench.models.identity import Identity, identify
from rvbench.models.named import NamedModel, tensors_of
from rvbench.models.opened_files import digests_of_files_read
from rvbench.models.sources import importing_from
from rvbench.models.state import in_evaluation
from rvbench.records.outcomes import Outcomes
from rvbench.records.schema import Json
from rvbench.records.statistics import accuracy_interval
from rvbench.records.store import Store


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """The images of a model, and how it is to be measured on them."""

    images: Images
    dataset: str
    profile: str
    seed: int
    device: torch.device
    batch_size: int | None = None
    named_classes: int = 0  # how many classes were numbered by sorting their names
    goal: Goal = ORDINARY

    def with_goal(self, goal: Goal) -> "Conditions":
        """Images of a class cannot be driven to it, so they are left out."""
        images = self.images
        if isinstance(goal.target, int):
            images = images.subset((images.labels != goal.target).nonzero().flatten())
        if not len(images):
            raise UserError(f"Every image is of class {goal.target} already. Give another --target or more images.")
        if goal.eight_bit:
            require_eight_bit(images)
        return replace(self, images=images, goal=goal)

    def starting_batch_size(self, scaled_to: tuple[int, ...] = ()) -> int:
        """256 small images, or as many pixels in larger ones. A GPU takes that for each GiB, up to 2,048 images."""
        fitting = max(4, min(256, 256 * 3 * 32 * 32 // torch.Size(scaled_to or self.images.shape).numel()))
        return self.batch_size or (
            min(2048, fitting * gibibytes(self.device)) if self.device.type == "cuda" else fitting
        )

    def shard_slices(self, most: int) -> list[slice]:
        """They are larger on a GPU, to fill its batches. Its memory plays no part, so a job can resume on another."""
        return list(self.images.slices(10 * most, 2**26) if self.device.type == "cuda" else self.images.slices(most))

    def fields(self) -> Json:
        return {"dataset": self.dataset, "profile": self.profile, "n": len(self.images), "seed": self.seed}

    def provenance(self) -> Json:
        return {
            "data_sha256": self.images.digest,
            "versions": _versions(),
            **made_with(),
            "hardware": hardware(self.device),
            "threads": torch.get_num_threads(),
        }


@cache
def _versions() -> dict[str, str]:
    installed = (name for name in ("rvbench", "torch", "pyautoattack") if find_spec(name))
    return {"python": platform.python_version()} | {name: version(name) for name in installed}


@dataclass
class PreparedModel:
    named: NamedModel
    conditions: Conditions
    target: Target
    findings: list[Finding]
    weights_digest: str  # taken before any pass, which may change a counter or a cache
    description: str = ""  # likewise
    _identity: Identity | None = field(default=None, init=False)

    def identity(self, store: Store) -> Identity:
        if self.named.is_built_in or not store.folder:
            return Identity(digest(self.weights_digest, self.named.settings))
        if self._identity is None:
            images, device = self.conditions.images, self.conditions.device
            points = probe_points(images).to(device)
            with true_float32(device), digests_of_files_read() as files:
                behaviour = within_memory(lambda: observe(self.target, points), self.target)
            exact = digest(self.weights_digest, self.named.settings, images.digest)
            clean = "" if self.target.randomized else digest(self.clean.to_json())
            description = digest(self.description, files) if files else self.description
            self._identity = identify(self.named.name, exact, description, clean, behaviour, store)
        return self._identity

    @cached_property
    def clean(self) -> Outcomes:
        return clean_outcomes(self.target, self.conditions.images, self.conditions.device, self.conditions.seed)

    def clean_in_one_draw(self) -> Outcomes:
        """For thousands of images, on which the judge's 64 draws would take hours and give the same mean."""
        under = self.conditions
        return clean_outcomes(replace(self.target, randomized=False), under.images, under.device, under.seed)

    @cached_property
    def wanted(self) -> torch.Tensor | None:
        """Under a targeted goal, the class that each image is to be driven to."""
        under, rule = self.conditions, self.conditions.goal.target
        if rule is None:
            return None
        return within_memory(
            lambda: wanted_classes(rule, self.target, under.images, under.device, under.seed), self.target
        )

    @cached_property
    def unattacked(self) -> Outcomes:
        """What every attack starts from. Under a targeted goal, a wrong image still has to be driven to its class."""
        under = self.conditions
        if self.wanted is None:
            return self.clean
        return clean_outcomes(self.target, under.images, under.device, under.seed, self.wanted)

    def warnings(self, clean_accuracy: float | None = None) -> list[Finding]:
        """A clean accuracy that is known already saves scoring the images."""
        accuracy = self.clean.accuracy if clean_accuracy is None else clean_accuracy
        n, classes = len(self.conditions.images), self.target.num_classes
        return self.findings + accuracy_findings(accuracy, n, classes, self.named.recorded_accuracy)

    def clean_fields(self, outcomes: Outcomes | None = None) -> Json:
        clean = self.clean if outcomes is None else outcomes
        return {"clean_accuracy": clean.accuracy, "clean_ci95": list(accuracy_interval(clean.accuracy, len(clean)))}

    def provenance(self, store: Store) -> Json:
        return {
            "model_key": self.identity(store).key,
            "weights_sha256": self.weights_digest,
            "defense_settings": self.named.settings,
            **self.conditions.provenance(),
        }


@contextmanager
def prepare(named: NamedModel, conditions: Conditions) -> Iterator[PreparedModel]:
    with importing_from(named.folder), in_evaluation(named.model, conditions.device) as model:
        weights = tensor_digest(tensors_of(model))
        description = "" if named.is_built_in else description_of(model, sorted(named.arguments.items()))
        sizing = Target(model, batch_size=conditions.starting_batch_size(named.scaled_to))
        with seeded("inspection"), true_float32(conditions.device):
            target, findings = within_memory(
                lambda: inspect_model(model, conditions.images, conditions.device, sizing.batch_size), sizing
            )
        require_all_classes(conditions.named_classes, target.num_classes)
        yield PreparedModel(named, conditions, target, [*named.findings, *findings], weights, description)
