"""The adversarial examples behind a figure."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rvbench.core.files import atomic_write
from rvbench.core.seeds import seeded
from rvbench.evaluation.cells import Cell
from rvbench.evaluation.judge import true_float32
from rvbench.evaluation.prepared import PreparedModel, prepare
from rvbench.records.outcomes import Outcomes, worst_case_choice
from rvbench.records.summaries import robust_outcomes


class Example(NamedTuple):
    clean: np.ndarray  # CHW
    adversarial: np.ndarray
    label: int
    clean_prediction: int
    prediction: int


@dataclass(frozen=True)
class Examples:
    prepared: PreparedModel
    points: Tensor
    outcomes: Outcomes

    @classmethod
    def of(cls, cells: Sequence[Cell]) -> "Examples":
        """Each image's worst point among finished cells that kept theirs. An image wrong when clean is its own."""
        outcomes, choice = worst_case_choice([robust_outcomes(cell.record) for cell in cells if cell.record])
        points, *others = (cell.points for cell in cells if cell.points is not None)
        for index, other in enumerate(others, 1):
            points = torch.where(torch.from_numpy(choice == index).view(-1, 1, 1, 1), other, points)
        return cls(cells[0].prepared, points, outcomes)

    def save(self, path: Path) -> None:
        """In float32, since rounding to 8 bits would undo some attacks."""
        with atomic_write(path) as file:
            np.savez(file, x=self.points.numpy(), y=self.prepared.conditions.images.labels.numpy(), adversarial=True)

    def gallery(self, count: int = 8) -> list[Example]:
        """The images that the attack harmed most."""
        conditions = self.prepared.conditions
        rows = torch.from_numpy(
            np.argsort(self.outcomes.per_sample - self.prepared.unattacked.per_sample, kind="stable")[:count]
        )
        (x, y), points = conditions.images[rows], self.points[rows]
        with prepare(self.prepared.named, conditions) as prepared, seeded("gallery"), torch.no_grad():
            with true_float32(conditions.device):
                logits = [prepared.target(batch.to(conditions.device)) for batch in (x, points)]
            before, after = (each.argmax(1).tolist() for each in logits)
        return [Example(*fields) for fields in zip(x.numpy(), points.numpy(), y.tolist(), before, after, strict=True)]
