"""The options that commands share."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from rvbench.core.devices import pick_device
from rvbench.core.errors import UserError, unknown_name
from rvbench.core.method import PROFILES
from rvbench.core.norms import NORMS
from rvbench.core.radius import parse_eps, parse_norm
from rvbench.core.threat import Threat
from rvbench.data import Dataset, open_dataset
from rvbench.defaults import DEFAULT_DATASET, default_profile
from rvbench.defenses.weight_files import read_weights
from rvbench.evaluation.prepared import Conditions
from rvbench.execution.workers import Workers
from rvbench.models.loading import load_model
from rvbench.models.named import NamedModel
from rvbench.models.names import with_unique_names
from rvbench.records.store import Store

Names = str | Sequence[str]
Radii = str | float | Sequence[str | float]
Location = str | os.PathLike[str]


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def split_commas(values: Iterable[Any]) -> list[Any]:
    """Text is split at commas. Repeats are dropped."""
    parts = (part for value in values for part in (value.split(",") if isinstance(value, str) else [value]))
    return list(dict.fromkeys(part.strip() if isinstance(part, str) else part for part in parts if str(part).strip()))


def name_list(names: Names | None) -> list[str]:
    return split_commas(as_list(names))


def threats_of(eps: Radii | None, norm: str) -> list[Threat]:
    norm = parse_norm(norm)
    typed = [NORMS[norm].default_eps] if eps is None else split_commas(as_list(eps))
    if not typed:
        raise UserError("No radius was given. Write --eps like 8/255 or 0.031.")
    return [Threat(norm, radius) for radius in sorted({parse_eps(value, norm) for value in typed})]


@dataclass(kw_only=True)
class Setup:
    """Each field is a keyword of the library calls, and a flag of the same name."""

    dataset: Location = DEFAULT_DATASET
    data_dir: Location | None = None
    resize: str | int | None = None
    profile: str = ""  # by default `quick` on fashion-mini, and `small` elsewhere
    n: int | None = None
    seed: int = 0
    device: str | torch.device = "auto"
    batch_size: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    results: Location | None = None
    no_train: bool = False
    weights: Location | Sequence[Location] | None = None
    model_args: Mapping[str, Any] = field(default_factory=dict)
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    workers: int | None = None
    ray_address: str | None = None

    def __post_init__(self) -> None:
        self.profile = self.profile or default_profile(str(self.dataset))
        if self.profile not in PROFILES:
            raise unknown_name("profile", self.profile, PROFILES)
        if self.batch_size is not None and self.batch_size < 1:
            raise UserError(f"--batch-size must be at least 1, not {self.batch_size}.")

    @cached_property
    def data(self) -> Dataset:
        folder = self.data_dir or os.environ.get("RVBENCH_DATA")
        return open_dataset(str(self.dataset), Path(folder).expanduser() if folder else None, self.resize)

    @cached_property
    def torch_device(self) -> torch.device:
        return pick_device(self.device)

    @cached_property
    def where(self) -> Workers:
        any_gpu = self.torch_device.type == "cuda" and str(self.device) in ("auto", "cuda")
        device = torch.device("cuda") if any_gpu else self.torch_device
        return Workers(count=self.workers, ray_address=self.ray_address, device=device)

    @cached_property
    def store(self) -> Store:
        return Store(Path(self.results).expanduser() if self.results else None)

    def hold_out(self, weights: Path | None = None) -> None:
        """Call before `conditions` where a defense is scored: it must not be tested on images that it trained on."""
        parted = self.data.with_training_set()
        if parted is not self.data and (weights is None or read_weights(weights)[1]["dataset"] == parted.name):
            self.data = parted

    def conditions(self, default_n: Mapping[str, int]) -> Conditions:
        test = self.data.test
        images = test.first(min(default_n[self.profile], len(test)) if self.n is None else self.n)
        return Conditions(
            images=images,
            dataset=self.data.name,
            profile=self.profile,
            seed=self.seed,
            device=self.torch_device,
            batch_size=self.batch_size,
        )

    def weight_files(self) -> list[Path]:
        return [Path(str(file)).expanduser() for file in as_list(self.weights)]

    def defense_weights(self, defenses: Sequence[str], models: Sequence[str]) -> Path | None:
        """The file that --weights gives for a defense, where there is no --model to take it."""
        if models:
            return None
        if self.model_args or self.mean or self.std:
            raise UserError("--model-arg, --mean and --std apply to --model. A defense normalises by itself.")
        files = self.weight_files()
        if files and (len(files), len(defenses)) != (1, 1):
            raise UserError("Without --model, --weights takes one file from `rvbench train`, for one defense.")
        return files[0] if files else None

    def own_models(self, specs: Sequence[str]) -> list[NamedModel]:
        """One model for each spec or, where one spec has several weight files, for each file."""
        files: list[Path | None] = [*self.weight_files()] if specs and self.weights else [None] * len(specs)
        if len(specs) == 1:
            specs = list(specs) * len(files)
        if len(files) != len(specs):
            raise UserError(f"There are {len(specs)} models but {len(files)} weight files. Give one for each.")
        models = [
            load_model(spec, weights=file, arguments=self.model_args, mean=self.mean, std=self.std)
            for spec, file in zip(specs, files, strict=True)
        ]
        return with_unique_names(models)
