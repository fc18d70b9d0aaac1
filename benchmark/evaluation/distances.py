"""Each image's distance to the nearest point found that fools the model, as the judge measures it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rvbench.attacks.cascade.attack import Cascade
from rvbench.attacks.minimal_distance import nearest_adversarial
from rvbench.attacks.minimal_distance.search import STEPS
from rvbench.core.errors import UserError
from rvbench.core.norms import NORMS
from rvbench.core.target import Ledger, Target
from rvbench.core.threat import Threat
from rvbench.evaluation.judge import check_proposal, judge
from rvbench.evaluation.measures.per_image import Measure
from rvbench.evaluation.prepared import PreparedModel
from rvbench.records.distances import as_array, finite, median_fields
from rvbench.records.schema import Json


@dataclass(frozen=True)
class MinimalDistance(Measure):
    kind = "distances"
    version = 1 + Cascade.version  # it rises with its own search, and with the attack that this runs
    expected_passes = 2 * STEPS

    norm: str
    steps: int = STEPS

    def settings(self) -> Json:
        return {"norm": self.norm, "steps": self.steps}

    def values(self, target: Target, x: Tensor, y: Tensor) -> list[float | None]:
        if target.company is not None:
            raise UserError(
                "An image's output depends on the other images in its batch, so it has no distance of its own. Give "
                "`rvbench run` a list of radii instead."
            )
        points = nearest_adversarial(target, x, y, self.norm, self.steps)
        points = check_proposal("for minimal distances", points, x, Threat(self.norm, math.inf))
        judged = replace(target, ledger=Ledger())
        right = torch.from_numpy(judge(judged, x, y, clean=True).score > 0)
        withstood = torch.from_numpy(judge(judged, points, y, clean=False).score > 0)
        distances = NORMS[self.norm].length(points - x).cpu().masked_fill(withstood, math.inf).masked_fill(~right, 0)
        return list(map(finite, distances.tolist()))

    def figures(self, values: list[float | None], prepared: PreparedModel) -> Json:
        return {**prepared.clean_fields(), **median_fields(as_array(values)), "distance": values}
