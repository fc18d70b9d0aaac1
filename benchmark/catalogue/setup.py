"""The options that commands share."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rvbench.catalogue.inputs import Inputs
from rvbench.core.devices import pick_device
from rvbench.core.errors import UserError, unknown_name
from rvbench.core.method import PROFILES, Method
from rvbench.core.norms import NORMS
from rvbench.core.progress import say
from rvbench.core.radius import parse_eps, parse_norm
from rvbench.core.threat import Threat
from rvbench.data import Dataset
from rvbench.data.class_lists import Classes
from rvbench.data.download import downloads
from rvbench.defaults import DEFAULT_DATASET, default_profile
from rvbench.defenses.weight_files import read_weights
from rvbench.evaluation.prepared import Conditions
from rvbench.execution.workers import Workers
from rvbench.models.loading import load_model
from rvbench.models.named import NamedModel
from rvbench.models.names import with_unique_names
from rvbench.models.normalization import user_normalization
from rvbench.models.robustbench_zoo import PREFIX, load_robustbench
from rvbench.records.store import Store

Names = str | Sequence[str]
Given = str | Method | type[Method]  # a name or FILE.py:CLASS; or the method itself
Methods = Given | Sequence[Given]
Model = str | Callable[..., Any]
Models = Model | Sequence[Model]
Radii = str | float | Sequence[str | float]
Location = str | os.PathLike[str]
Channels = str | float | Sequence[str | float]

_announced: ContextVar[set[str]] = ContextVar("announced")


@contextmanager
def one_command(dry_run: bool = False) -> Iterator[None]:
    """Within this, each set of images is announced once, and a dry run downloads nothing."""
    token = _announced.set(set())
    try:
        with downloads(allowed=not dry_run):
            yield
    finally:
        _announced.reset(token)


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def split_commas(values: Iterable[Any]) -> list[Any]:
    """Text is split at commas. Repeats are dropped."""
    parts = (part for value in values for part in (value.split(",") if isinstance(value, str) else [value]))
    return list(dict.fromkeys(part.strip() if isinstance(part, str) else part for part in parts if str(part).strip()))


def name_list(names: Methods | None) -> list[Any]:
    return split_commas(as_list(names))


def threats_of(eps: Radii | None, norm: str) -> list[Threat]:
    norm = parse_norm(norm)
    typed = [NORMS[norm].default_eps] if eps is None else split_commas(as_list(eps))
    if not typed:
        raise UserError("No radius was given. Write --eps like 8/255 or 0.031.")
    return [Threat(norm, radius) for radius in sorted({parse_eps(value, norm) for value in typed})]


def listed_threats(threat: Names | Mapping[str, str | float]) -> list[Threat]:
    """From text such as linf:8/255,l2:0.5."""
    threats = []
    typed = [f"{norm}:{eps}" for norm, eps in threat.items()] if isinstance(threat, Mapping) else threat
    for text in name_list(typed) or [""]:
        norm, _, eps = (part.strip() for part in str(text).partition(":"))
        if not eps:
            raise UserError(f"--threat takes norms with their radii, like linf:8/255,l2:0.5, not {text!r}.")
        threats.append(Threat(norm, parse_eps(eps, norm)))
    return list(dict.fromkeys(threats))


def channel_values(flag: str, given: Any) -> Any:
    """Numbers from text such as 125.3/255,0.48. Anything but text is left as it is."""
    parts = given.strip("()[] ").replace(",", " ").replace(" / ", "/").split() if isinstance(given, str) else given
    if not isinstance(parts, list | tuple):
        return given

    def number(text: str) -> float:
        above, slash, below = text.partition("/")
        return float(above) / float(below if slash else 1)

    try:
        return [number(part) if isinstance(part, str) else part for part in parts]
    except (ValueError, ZeroDivisionError):
        raise UserError(
            f"{flag} takes a number or a fraction for each channel, like 0.49,0.48,0.45 or 125.3/255, not {given!r}."
        ) from None


class Suited(NamedTuple):
    """A model with the images as it needs them."""

    model: NamedModel
    conditions: Conditions
    class_names: list[str]


def shared_conditions(all_of: Sequence[Conditions]) -> Conditions:
    """For models that are scored on each other's adversarial examples."""
    if len({conditions.images.digest for conditions in all_of}) > 1:
        raise UserError(
            "These models need the same images, but they scale them or number their classes differently. Give one "
            "size for all, like --resize 256:224. Their outputs must be in one order, which --classes FILE can state."
        )
    return all_of[0]


@dataclass(kw_only=True)
class Setup:
    """Each field is a keyword of the library calls, and a flag of the same name."""

    dataset: Any = DEFAULT_DATASET
    data_dir: Location | None = None
    resize: str | int | None = None
    classes: Classes | None = None
    profile: str = ""  # by default `quick` on fashion-mini, and `small` elsewhere
    name: Names | None = None
    n: int | None = None
    seed: int = 0
    device: str | torch.device = "auto"
    batch_size: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    results: Location | None = None
    no_train: bool = False
    weights: Location | Sequence[Location] | None = None
    model_args: Mapping[str, Any] = field(default_factory=dict)
    mean: Channels | None = None
    std: Channels | None = None
    allow_low_accuracy: bool = False
    workers: int | None = None
    ray_address: str | None = None

    def __post_init__(self) -> None:
        self.profile = self.profile or default_profile(self.dataset_text)
        if self.profile not in PROFILES:
            raise unknown_name("profile", self.profile, PROFILES)
        if self.batch_size is not None and self.batch_size < 1:
            raise UserError(f"--batch-size must be at least 1, not {self.batch_size}.")
        self._mean, self._std = channel_values("--mean", self.mean), channel_values("--std", self.std)
        self._said: set[str] = set()
        self._holds_out = False

    @property
    def dataset_text(self) -> str:
        """Empty for images in memory."""
        return str(self.dataset) if isinstance(self.dataset, str | os.PathLike) else ""

    @property
    def changes_pixels(self) -> bool:
        """Whether --mean and --std are given, and are not 0 and 1."""
        normalize = user_normalization(self._mean, self._std)
        return normalize is not None and bool(normalize.mean.any() or (normalize.std != 1).any())

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs(
            source=self.dataset,
            data_dir=self.data_dir,
            resize=self.resize,
            classes=self.classes,
            allow_low_accuracy=self.allow_low_accuracy,
        )

    @cached_property
    def data(self) -> Dataset:
        return self.inputs.dataset()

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
            self.data, self._holds_out = parted, True

    def announce(self, data: Dataset) -> None:
        said = _announced.get(self._said)
        if (summary := data.summary()) not in said:
            said.add(summary)
            say(summary)

    def suited(self, named: NamedModel, default_n: Mapping[str, int]) -> Suited:
        """For a user's model, which may have its own preprocessing and its own order of classes."""
        named, data = self.inputs.suited_to(named, self.torch_device, self.batch_size)
        if self._holds_out:
            data = self.data if data is self.inputs.dataset() else data.with_training_set()
        return Suited(named, self.conditions(default_n, data), data.class_names)

    def conditions(self, default_n: Mapping[str, int], data: Dataset | None = None) -> Conditions:
        data = data or self.data
        self.announce(data)
        images = data.test.first(min(default_n[self.profile], len(data.test)) if self.n is None else self.n)
        return Conditions(
            images=images,
            dataset=data.name,
            named_classes=data.named_classes,
            profile=self.profile,
            seed=self.seed,
            device=self.torch_device,
            batch_size=self.batch_size,
        )

    def weight_files(self) -> list[Path]:
        return [Path(str(file)).expanduser() for file in as_list(self.weights)]

    def defense_weights(self, defenses: Sequence[str], models: Sequence[Model]) -> Path | None:
        """The file that --weights gives for a defense, where there is no --model to take it."""
        if models:
            return None
        if self.model_args or self.mean is not None or self.std is not None:
            raise UserError("--model-arg, --mean and --std apply to --model. A defense normalises by itself.")
        files = self.weight_files()
        if files and (len(files), len(defenses)) != (1, 1):
            raise UserError("Without --model, --weights takes one file from `rvbench train`, for one defense.")
        return files[0] if files else None

    def own_models(self, specs: Sequence[Model], norm: str = "linf") -> list[NamedModel]:
        """One model for each spec or, where one spec has several weight files, for each file."""
        files: list[Path | None] = [*self.weight_files()] if specs and self.weights else [None] * len(specs)
        if len(specs) == 1:
            specs = list(specs) * len(files)
        if len(files) != len(specs):
            raise UserError(f"There are {len(specs)} models but {len(files)} weight files. Give one for each.")
        return with_unique_names([self._load(spec, file, norm) for spec, file in zip(specs, files, strict=True)])

    def _load(self, spec: Model, file: Path | None, norm: str) -> NamedModel:
        if not (isinstance(spec, str) and spec.startswith(PREFIX)):
            return load_model(spec, weights=file, arguments=self.model_args, mean=self._mean, std=self._std)
        if file or self.mean is not None or self.std is not None:
            raise UserError(f"{spec} has its own weights and normalisation. Leave out --weights, --mean and --std.")
        return load_robustbench(spec.removeprefix(PREFIX), self.model_args, self.dataset_text, norm)
