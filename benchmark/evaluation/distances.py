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
from rvbench.evaluation.measures import Measure
from rvbench.evaluation.prepared import PreparedModel
from rvbench.evaluation.shards import propose
from rvbench.records.distances import as_array, finite, median_fields
from rvbench.records.schema import Json

CHECKED_IMAGES, CHECKED_SHARE = 8, 0.8  # so many images are attacked at this share of their least distance
CHECKED_OUTSIDE_LINF = 32  # there, cascade finds much by trying one image's perturbation on the others


@dataclass(frozen=True)
class MinimalDistance(Measure):
    kind = "distances"
    version = 2
    expected_passes = STEPS

    norm: str
    steps: int = STEPS

    def settings(self) -> Json:
        return {"norm": self.norm, "steps": self.steps}

    def values(self, target: Target, x: Tensor, y: Tensor, *, is_first: bool) -> list[float | None]:
        if target.company is not None:
            raise UserError(
                "An image's output depends on the other images in its batch, so it has no distance of its own. Give "
                "`rvbench run` a list of radii instead."
            )
        points = nearest_adversarial(target, x, y, self.norm, self.steps)
        points = check_proposal("for minimal distances", points, x, Threat(self.norm, math.inf))
        right = judge(replace(target, ledger=Ledger()), x, y, clean=True).score > 0
        distances = self._judged(target, points, x, y)
        distances[torch.from_numpy(~right)] = 0
        if is_first:
            self._check_against_cascade(target, x, y, distances)
        return list(map(finite, distances.tolist()))

    def figures(self, values: list[float | None], prepared: PreparedModel) -> Json:
        return {**prepared.clean_fields(), **median_fields(as_array(values)), "distance": values}

    def _judged(self, target: Target, points: Tensor, x: Tensor, y: Tensor) -> Tensor:
        withstood = judge(replace(target, ledger=Ledger()), points, y, clean=False).score > 0
        return NORMS[self.norm].length(points - x).cpu().masked_fill(torch.from_numpy(withstood), math.inf)

    def _check_against_cascade(self, target: Target, x: Tensor, y: Tensor, distances: Tensor) -> None:
        """A misleading gradient gives distances that are too large, which only another attack can show."""
        found = ((distances > 0) & distances.isfinite()).nonzero().flatten()
        count = CHECKED_IMAGES if NORMS[self.norm].is_box else CHECKED_OUTSIDE_LINF
        rows = found[distances[found].argsort(stable=True)][len(found) // 2 :][:count]
        if not len(rows):
            return
        radius = CHECKED_SHARE * float(distances[rows[0]])
        threat = Threat(self.norm, math.floor(radius) if self.norm == "l0" else radius)
        nearer = self._judged(target, propose("cascade", Cascade(), target, x[rows], y[rows], threat), x[rows], y[rows])
        target.ledger.warnings.pop("weak_search", None)  # it is about cascade's own figure
        distances[rows] = distances[rows].minimum(nearer)
        if (broken := int(nearer.isfinite().sum())) >= 2:
            target.warn(
                "distances_loose",
                f"cascade broke {broken} of {len(rows)} images at {threat.norm} {threat.eps:.3g}, well within the "
                "distances found for them, so the true distances are smaller. Use `rvbench run` at several radii.",
            )
