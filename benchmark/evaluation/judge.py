"""Attacks propose, the judge decides: on the unmodified model, and on draws that no attack has seen."""

import numpy as np
import torch
from torch import Tensor

from rvbench.core.errors import UserError
from rvbench.core.precision import true_float32
from rvbench.core.target import Target
from rvbench.core.threat import Threat
from rvbench.records.outcomes import Outcomes

DRAWS = 32  # for choosing between a randomised model's points, and as many again for scoring them


def check_proposal(attack: str, points: object, x: Tensor, threat: Threat) -> Tensor:
    """The points as float32 in [0, 1], if they are what the threat allows."""
    if not isinstance(points, Tensor) or points.shape != x.shape:
        got = f"shape {tuple(points.shape)}" if isinstance(points, Tensor) else f"a {type(points).__name__}"
        raise UserError(f"The attack {attack} returned {got} for images of shape {tuple(x.shape)}.")
    points = points.detach().to(x)
    outside = ~threat.contains(points, x)
    if outside.any():
        raise UserError(
            f"The attack {attack} returned {int(outside.sum())} of {len(x)} points that are not finite, outside "
            f"[0, 1] or outside the ball ({threat}; the farthest is at {threat.distance(points, x).max():.4g}). "
            "End it with threat.project(points, around=x)."
        )
    return points.clamp(0, 1).contiguous()


def require_finite_logits(target: Target, where: str) -> None:
    if target.ledger.non_finite:
        raise UserError(
            f"The model returned NaN or infinite logits {where}, so it cannot be scored. Look for a logarithm of 0, "
            "a division by 0 or an overflow in half precision. A mask that acts only now and then must be finite, "
            "like -1e4."
        )


@torch.no_grad()
def judge(target: Target, points: Tensor, y: Tensor, *, clean: bool, wanted: Tensor | None = None) -> Outcomes:
    """A clean image must be right and accepted. An attack must be wrong and accepted, or the model withstood it.

    Given the `wanted` classes, the model withstands every answer but that one.
    """

    def withstood(draws: int) -> np.ndarray:
        counts = torch.zeros_like(y)
        for rows in target.batches(len(y)):
            for _ in range(draws):
                logits, alarm = target.guarded(points[rows])
                answers, rejected = logits.argmax(1), alarm > 0
                right = answers == y[rows] if wanted is None else answers != wanted[rows]
                counts[rows] += right & ~rejected if clean else right | rejected
        return counts.cpu().numpy().astype(np.uint8)

    draws = DRAWS if target.randomized else 1
    with true_float32(points.device):
        score = withstood(draws)
        selection = withstood(draws) if target.randomized else score
    require_finite_logits(target, "on clean images" if clean else "on attacked images")
    return Outcomes(score, selection, draws)
