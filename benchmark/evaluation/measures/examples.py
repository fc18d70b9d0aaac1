"""The adversarial examples behind a figure."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rvbench.core.outputs import write_output
from rvbench.core.precision import true_float32
from rvbench.core.seeds import seeded
from rvbench.evaluation.kept_points import EXAMPLES, most_harmed
from rvbench.evaluation.measures.attack import Cell
from rvbench.evaluation.prepared import prepare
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
    points: Tensor
    labels: Tensor
    outcomes: Outcomes

    @classmethod
    def of(cls, cells: Sequence[Cell]) -> "Examples":
        """Each image's worst point among finished cells that kept theirs. An image wrong when clean is its own."""
        outcomes, choice = worst_case_choice([robust_outcomes(cell.record) for cell in cells if cell.record])
        points, *others = (cell.points for cell in cells if cell.points is not None)
        for index, other in enumerate(others, 1):
            points = torch.where(torch.from_numpy(choice == index).view(-1, 1, 1, 1), other, points)
        return cls(points, cells[0].conditions.images.labels, outcomes)

    def save(self, path: Path) -> None:
        """In float32, since rounding to 8 bits would undo some attacks."""
        with write_output(path) as file:
            np.savez(file, x=self.points.numpy(), y=self.labels.numpy(), adversarial=True)


def gallery(cells: Sequence[Cell]) -> list[Example]:
    """The images that the attacks harmed most, or the first ones if none was attacked."""
    named, conditions = cells[0].subject.model.named, cells[0].conditions
    harmed = most_harmed(each for cell in cells for each in cell.examples)
    x, y = conditions.images[torch.tensor([each.row for each in harmed]) if harmed else slice(EXAMPLES)]
    points = torch.stack([each.point for each in harmed]) if harmed else x
    with prepare(named, conditions) as prepared, seeded("gallery"), torch.no_grad(), true_float32(conditions.device):
        before, after = (prepared.target(batch.to(conditions.device)).argmax(1).tolist() for batch in (x, points))
    return [Example(*fields) for fields in zip(x.numpy(), points.numpy(), y.tolist(), before, after, strict=True)]
