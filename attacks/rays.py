"""RayS, the authors' hierarchical variant. It stops at the threat's radius, and bisects to a share of that radius."""

import torch
from torch import Tensor

from rvbench.attacks.base import attacks
from rvbench.attacks.queries import DecisionAttack, Oracle
from rvbench.core.target import Target
from rvbench.core.threat import Threat, per_image

_TOLERANCE = 1e-3  # of a bisection, as a share of eps


@attacks.register("rays")
class RayS(DecisionAttack):
    """From labels alone: flips ever smaller blocks of a direction's signs, wherever that brings the boundary nearer."""

    citation = "Chen and Gu, KDD 2020"
    norms = ("linf",)
    knows_detector = True

    queries: int = 10_000

    def __post_init__(self) -> None:
        self.require_positive("queries")

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        if target.randomized:
            target.warn("single_draws", "The attack stops at one lucky draw, so this figure is too high.")
        self.search(oracle := Oracle(target, x, y, threat, self.queries))
        return oracle.points

    def search(self, oracle: Oracle) -> None:
        """Each pass has one query of each open image: a new direction, or a step of the bisection that follows one."""
        x, eps = oracle.x, oracle.threat.eps
        blocks, places = _blocks(x[0].numel()).to(x.device), torch.arange(x[0].numel(), device=x.device)
        signs, turn = torch.ones_like(x), torch.zeros_like(oracle.y)
        # The model is fooled at `high` along the signs, once any have been accepted, and not at `low`.
        low, high = x.new_ones(len(x)), x.new_ones(len(x))
        while len(rows := oracle.is_open.nonzero().flatten()):
            near, far = low[rows], high[rows]
            is_new = far - near <= _TOLERANCE * eps + 1e-6
            start, stop = blocks[turn[rows] % len(blocks)].T[:, :, None]
            flipped = ((places >= start) & (places < stop) & is_new[:, None]).view(-1, *x.shape[1:])
            tried = torch.where(flipped, -signs[rows], signs[rows])
            radius = torch.where(is_new, far, torch.where(near < eps, eps, (near + far) / 2))
            _, is_fooled = oracle.ask(x[rows].addcmul(per_image(radius), tried).clamp_(0, 1), rows)
            signs[rows[is_fooled]] = tried[is_fooled]
            high[rows] = torch.where(is_fooled, radius, far)
            low[rows] = torch.where(is_new, near.masked_fill(is_fooled, 0), torch.where(is_fooled, near, radius))
            turn[rows] += is_new

    def expected_passes(self, target: Target) -> int:
        return self.queries


def _blocks(size: int) -> Tensor:
    """The start and stop of none, of the whole, of its halves and so on, down to single values."""
    found = [torch.zeros(1, 2, dtype=torch.int64)]
    for level in range((size - 1).bit_length() + 1):
        count = min(2**level, size)
        found.append((torch.arange(count + 1) * size // count).unfold(0, 2, 1))
    return torch.cat(found)
