"""The proven lower bound on robust accuracy, as a measure."""

from dataclasses import asdict, dataclass

import numpy as np
from torch import Tensor

from rvbench.core.target import Target
from rvbench.core.threat import Threat
from rvbench.evaluation.bounds import certified
from rvbench.evaluation.bounds.region import require_supported_norm
from rvbench.evaluation.measures.per_image import Measure
from rvbench.evaluation.prepared import PreparedModel
from rvbench.records.outcomes import Outcomes
from rvbench.records.schema import Json
from rvbench.records.summaries import accuracy_fields


@dataclass(frozen=True)
class Certification(Measure):
    kind = "certificates"
    version = 2
    shard_size = 32
    expected_passes = 2
    has_estimate = False

    threat: Threat

    def __post_init__(self) -> None:
        require_supported_norm(self.threat)

    def settings(self) -> Json:
        return asdict(self.threat)

    def values(self, target: Target, x: Tensor, y: Tensor) -> list[bool]:
        return certified(target, x, y, self.threat).tolist()

    def figures(self, values: list[bool], prepared: PreparedModel) -> Json:
        proven = np.array(values, np.uint8)
        outcomes = Outcomes(proven, proven)
        return {
            **prepared.clean_fields(),
            "certified_accuracy": outcomes.accuracy,
            "certified_ci95": accuracy_fields(outcomes)["ci95"],
            "outcomes": {"clean": prepared.clean.to_json(), "certified": outcomes.to_json()},
        }
