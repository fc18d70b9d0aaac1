"""A model made ready for one set of images: inspected, identified and scored when clean."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import version

import torch

from rvbench.core.errors import Finding
from rvbench.core.fingerprint import tensor_digest
from rvbench.core.seeds import seeded
from rvbench.core.target import Target
from rvbench.data.images import Images
from rvbench.evaluation.inspection import accuracy_findings, inspect_model
from rvbench.evaluation.labels import label_findings
from rvbench.evaluation.shards import clean_outcomes, hardware, within_memory
from rvbench.models.identity import model_key
from rvbench.models.named import NamedModel, in_evaluation, tensors_of
from rvbench.records.outcomes import Outcomes
from rvbench.records.schema import Clean, Json, ModelNames, Sample
from rvbench.records.statistics import accuracy_interval


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """What all the cells of one run share."""

    images: Images
    dataset: str
    profile: str
    seed: int
    device: torch.device
    batch_size: int | None = None
    named_classes: int = 0  # how many classes were numbered by sorting their names

    @property
    def starting_batch_size(self) -> int:
        """256 small images, or as many pixels in larger ones; four times that on a GPU."""
        fitting = max(4, min(256, 256 * 3 * 32 * 32 // torch.Size(self.images.shape).numel()))
        return self.batch_size or fitting * (4 if self.device.type == "cuda" else 1)

    def fields(self) -> Sample:
        return {"dataset": self.dataset, "profile": self.profile, "n": len(self.images), "seed": self.seed}

    def provenance(self) -> Json:
        return {
            "data_sha256": self.images.digest,
            "versions": _versions(),
            "hardware": hardware(self.device),
            "threads": torch.get_num_threads(),
        }


@cache
def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {
        name: version(name) for name in ("rvbench", "torch", "pyautoattack")
    }


@dataclass
class PreparedModel:
    named: NamedModel
    conditions: Conditions
    target: Target
    findings: list[Finding]

    @cached_property
    def key(self) -> str:
        return model_key(self.named, self.target, self.conditions.images[:1][0].to(self.conditions.device))

    @cached_property
    def clean(self) -> Outcomes:
        return clean_outcomes(self.target, self.conditions.images, self.conditions.device, self.conditions.seed)

    def warnings(self) -> list[Finding]:
        n, recorded = len(self.clean), self.named.recorded_accuracy
        labels = label_findings(self.conditions.named_classes, self.target.num_classes)
        return self.findings + labels + accuracy_findings(self.clean.accuracy, n, self.target.num_classes, recorded)

    def names(self) -> ModelNames:
        return {"defense": self.named.name, "defense_changes": self.named.changes, **self.conditions.fields()}

    def clean_fields(self) -> Clean:
        interval = accuracy_interval(self.clean.accuracy, len(self.clean))
        return {"clean_accuracy": self.clean.accuracy, "clean_ci95": list(interval)}

    @cached_property
    def provenance(self) -> Json:
        return {
            "model_key": self.key,
            "weights_sha256": tensor_digest(tensors_of(self.target.model)),
            "defense_settings": self.named.settings,
            **self.conditions.provenance(),
        }


@contextmanager
def prepare(named: NamedModel, conditions: Conditions) -> Iterator[PreparedModel]:
    with in_evaluation(named.model, conditions.device) as model:
        sizing = Target(model, batch_size=conditions.starting_batch_size)
        with seeded("inspection"):
            target, findings = within_memory(
                lambda: inspect_model(model, conditions.images, conditions.device, sizing.batch_size), sizing
            )
        yield PreparedModel(named, conditions, target, [*named.findings, *findings])
