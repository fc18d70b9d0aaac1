"""What one part is given, and the file in which it notes what the store of results has no place for."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rvbench.catalogue.setup import Setup
from rvbench.core.devices import pick_device
from rvbench.core.files import atomic_write
from rvbench.defaults import DEFAULT_DATASET
from rvbench.evaluation.shards import hardware


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    deadline: float  # in seconds since the epoch
    results: Path
    data_dir: Path | None
    epochs: dict[str, int]  # by setting, where the user has chosen them
    rival_images: int | None
    is_toy: bool

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.time()

    @property
    def profile(self) -> str:
        return "quick" if self.is_toy else "gpu"

    @property
    def device(self) -> torch.device:
        return pick_device("auto")

    def setup(self, dataset: str) -> Setup:
        return Setup(dataset=DEFAULT_DATASET if self.is_toy else dataset, data_dir=self.data_dir, profile=self.profile)

    @property
    def notes(self) -> dict[str, Any]:
        return json.loads(self._file.read_text()) if self._file.exists() else {}

    def note(self, **figures: Any) -> None:
        notes = self.notes | {"hardware": hardware(self.device), "torch": str(torch.__version__)} | figures
        with atomic_write(self._file) as file:
            file.write(json.dumps(notes, indent=1).encode() + b"\n")
        print(json.dumps(figures), flush=True)

    @property
    def _file(self) -> Path:
        return self.results / "timings" / f"{self.name}{'-toy' * self.is_toy}.json"
