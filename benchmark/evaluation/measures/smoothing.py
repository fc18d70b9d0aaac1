"""The L2 radius within which a randomly smoothed model keeps its answer (Cohen, Rosenfeld and Kolter, 2019)."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from scipy.special import betaincinv, ndtri
from torch import Tensor

from rvbench.core.errors import UserError
from rvbench.core.target import Target
from rvbench.evaluation.judge import require_finite_logits
from rvbench.evaluation.measures.per_image import Measure
from rvbench.evaluation.prepared import PreparedModel
from rvbench.records.schema import Json

SELECTION = (
    100  # draws that choose the class. Those that bound its probability are others, or the bound would be biased
)


@dataclass(frozen=True)
class Smoothing(Measure):
    """An image's value is its radius. That is 0 where the smoothed model is wrong, and None where it abstains."""

    kind = "smoothing"
    shard_size = 32

    sigma: float
    samples: int
    alpha: float

    def __post_init__(self) -> None:
        if not (0 < self.sigma < math.inf and 0 < self.alpha < 0.5):
            raise UserError("--sigma must be above 0, like 0.25, and --alpha between 0 and 0.5, like 0.001.")
        object.__setattr__(self, "sigma", float(self.sigma))
        object.__setattr__(self, "expected_passes", SELECTION + self.samples)

    def require_within_reach(self, eps: float) -> None:
        """Beyond it, even a model that is right on every draw would get 0%."""
        if eps >= (most := self._radius(self.samples) or 0):
            raise UserError(
                f"With sigma {self.sigma:g}, {self.samples:,} draws can prove a radius below {most:.3g}, but not "
                f"{eps:g}. Give a smaller --eps, more --samples or a larger --sigma."
            )

    def settings(self) -> Json:
        return {"norm": "l2", **asdict(self)}

    @torch.no_grad()
    def values(self, target: Target, x: Tensor, y: Tensor) -> list[float | None]:
        if target.randomized or target.company is not None:
            raise UserError(
                "Smoothing needs independent draws, so the model's answer must depend on the image alone. Give the "
                "model without noise or batch statistics of its own; rvbench adds the noise."
            )
        radii = []
        for image, label in zip(x, y.tolist(), strict=True):
            chosen = int(self._votes(target, image, SELECTION).argmax())
            radius = self._radius(int(self._votes(target, image, self.samples)[chosen]))
            radii.append(radius and radius * (chosen == label))
        require_finite_logits(target, "on noisy images, which are not clipped to [0, 1]")
        return radii

    def figures(self, values: list[Any], prepared: PreparedModel) -> Json:
        return {"abstention_rate": values.count(None) / len(values), "radius": values}

    def _votes(self, target: Target, image: Tensor, draws: int) -> Tensor:
        """A draw that a detector rejects votes for no class."""
        votes = image.new_zeros(target.num_classes, dtype=torch.int64)
        for rows in target.batches(draws):
            noise = image.new_empty(rows.stop - rows.start, *image.shape).normal_(0, self.sigma)
            logits, alarm = target.guarded(noise.add_(image))
            votes.index_add_(0, logits.argmax(1), (alarm <= 0).long())
        return votes

    def _radius(self, votes: int) -> float | None:
        """From Clopper and Pearson's one-sided bound on the probability of the chosen class."""
        least = betaincinv(votes, self.samples - votes + 1, self.alpha) if votes else 0
        return self.sigma * float(ndtri(least)) if least > 0.5 else None
