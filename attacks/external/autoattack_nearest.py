"""The audit's check of `cascade` against the full AutoAttack, at a small part of the latter's cost."""

import torch
from torch import Tensor

from rvbench.attacks.base import Attack
from rvbench.attacks.cascade.attack import Cascade
from rvbench.attacks.external.autoattack import AutoAttack
from rvbench.attacks.losses import margin
from rvbench.core.target import Target
from rvbench.core.threat import Threat

_DRAWS = 20


class AutoAttackOnNearest(Attack):
    """`cascade`, and then AutoAttack on the survivors that came nearest to falling."""

    version = 1000 * Cascade.version + AutoAttack.version + 100
    shard_size = Cascade.shard_size
    pooled = True

    images: int = 8

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        points = Cascade()(target, x, y, threat).detach().clone()
        margins, fooled = _measured(target, points, y)
        standing = (fooled <= 0.5).nonzero().flatten()
        rows = standing[margins[standing].argsort(descending=True, stable=True)][: self.images]
        if not len(rows):
            return points
        found = AutoAttack()(target, x[rows], y[rows], threat).detach()
        rise = _measured(target, found, y[rows])[1] - fooled[rows]
        points[rows[rise > 0]] = found[rise > 0]
        broken = max(0, round(float(rise.sum())))
        tried = f"{broken} of the {len(rows)} survivors of cascade that came nearest to falling, among {len(x)} images"
        # Where half of those tried fall, their number says nothing about how many more would.
        if broken > max(1, 0.01 * len(x)) or 2 * broken >= self.images:
            cure = "Others may fall too: run --attack cascade,autoattack with --set effort=thorough."
            target.warn("autoattack_stronger", f"AutoAttack broke {tried}. {cure}")
        else:
            target.note("autoattack_checked", f"AutoAttack broke {tried}.")
        return points

    def expected_passes(self, target: Target) -> int:
        return Cascade().expected_passes(target) + AutoAttack().expected_passes(target) * self.images // 100


@torch.no_grad()
def _measured(target: Target, points: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The mean margin, and the share of draws on which the point is misclassified."""
    margins, fooled = [], []
    for rows in target.batches(len(y)):
        logits = torch.stack([target(points[rows]) for _ in range(_DRAWS if target.randomized else 1)])
        margins.append(margin(logits, y[rows]).mean(0))
        fooled.append((logits.argmax(-1) != y[rows]).float().mean(0))
    return torch.cat(margins), torch.cat(fooled)
