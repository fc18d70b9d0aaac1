"""The file from which an interrupted training goes on."""

import io
import pickle
import time
from pathlib import Path
from typing import Any

import torch

from rvbench.core.errors import UserError
from rvbench.core.files import atomic_write
from rvbench.core.progress import say

CHECKPOINT_VERSION = 1

PATIENCE = 50  # times as long as the last checkpoint took to write, before the next is due


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path, self._due = path, 0.0

    @property
    def is_due(self) -> bool:
        """By the clock, since a large model's checkpoint can take longer than its epoch."""
        return time.monotonic() >= self._due

    def write(self, state: dict[str, Any]) -> None:
        started, contents = time.monotonic(), io.BytesIO()
        torch.save({"version": CHECKPOINT_VERSION, **state}, contents)  # a full disk would hide its cause in here
        with atomic_write(self.path) as file:
            file.write(contents.getbuffer())
        self._due = time.monotonic() + PATIENCE * (time.monotonic() - started)

    def read(self) -> dict[str, Any]:
        if not self.path.exists():
            return {}
        try:
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
            version = saved["version"]
        except (RuntimeError, OSError, EOFError, KeyError, IndexError, TypeError, pickle.UnpicklingError):
            say(f"{self.path} is truncated or not a checkpoint of rvbench; training starts again.")
            return {}
        if version > CHECKPOINT_VERSION:
            raise UserError(f"{self.path} was written by a newer rvbench. Upgrade, or delete it to start again.")
        return saved
