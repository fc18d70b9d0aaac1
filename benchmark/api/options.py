"""The keywords that several library calls take. `Setup` holds their defaults, and each is also a flag."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import torch

from rvbench.api.keywords import Location
from rvbench.catalogue.setup import Channels, Names
from rvbench.data.class_lists import Classes


class MachineOptions(TypedDict, total=False):
    data_dir: Location | None
    device: str | torch.device


class DataOptions(MachineOptions, total=False):
    dataset: Any  # a name, a path, or images in memory, such as (x, y)
    resize: str | int | None
    classes: Classes | None
    profile: str
    settings: Mapping[str, Any]


class BatchOptions(TypedDict, total=False):
    seed: int
    batch_size: int | None


class WorkerOptions(TypedDict, total=False):
    no_train: bool
    workers: int | None
    ray_address: str | None


class TrainOptions(DataOptions, BatchOptions):
    pass


class ReproduceOptions(MachineOptions, WorkerOptions, total=False):
    batch_size: int | None  # but no seed, which a cell's key does not cover


class LoadOptions(DataOptions, total=False):
    no_train: bool
    weights: Location | Sequence[Location] | None


class LoadDetectorOptions(LoadOptions, WorkerOptions):
    pass


class DetectOptions(LoadDetectorOptions, BatchOptions, total=False):
    name: Names | None
    n: int | None
    results: Location | None


class ModelOptions(DetectOptions, total=False):
    model_args: Mapping[str, Any]
    mean: Channels | None
    std: Channels | None
    allow_low_accuracy: bool
