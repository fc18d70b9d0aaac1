"""Accuracy on corrupted images, as a measure. They are judged as clean images are, since no attack chose them."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from rvbench.core.target import Target
from rvbench.evaluation.judge import DRAWS, judge
from rvbench.evaluation.measures.per_image import Measure
from rvbench.evaluation.prepared import PreparedModel
from rvbench.records.outcomes import Outcomes
from rvbench.records.schema import Json
from rvbench.records.summaries import accuracy_fields


@dataclass(frozen=True)
class CorruptedAccuracy(Measure):
    kind = "corruptions"
    shard_size = 2048

    corruption: str
    severity: int

    def settings(self) -> Json:
        return {"corruption": self.corruption, "severity": self.severity}

    def values(self, target: Target, x: Tensor, y: Tensor) -> list[int]:
        return judge(target, x, y, clean=True).score.tolist()

    def figures(self, values: list[int], prepared: PreparedModel) -> Json:
        right = np.array(values, np.uint8)
        outcomes = Outcomes(right, right, DRAWS if prepared.target.randomized else 1)
        interval = accuracy_fields(outcomes)["ci95"]
        return {"accuracy": outcomes.accuracy, "ci95": interval, "outcomes": {"corrupted": outcomes.to_json()}}
