"""Gradients by finite differences, for a model that gives none or misleading ones."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn import functional

from rvbench.attacks.gradients.goals import Outputs
from rvbench.attacks.gradients.views import View
from rvbench.core.norms import NORMS
from rvbench.core.seeds import draw_seed, seeded
from rvbench.core.target import Target
from rvbench.core.threat import Threat

_MOST_PROBES = 3072  # larger images are probed in tiles


def probe_grid(shape: torch.Size) -> tuple[int, int, int]:
    tile = math.ceil(math.sqrt(shape.numel() / _MOST_PROBES))
    return shape[0], math.ceil(shape[1] / tile), math.ceil(shape[2] / tile)


def estimated_view(real: View, target: Target, threat: Threat) -> View:
    """One gradient costs a pass for each value of the image, but then serves every class."""

    def forward(points: Tensor, draws: int) -> Outputs:
        with torch.no_grad():
            outputs = real.forward(points, draws)
        if not points.requires_grad:
            return outputs
        fixed = points.detach()
        linear = torch.stack(
            [_linear_term(real, target, threat, *each) for each in zip(fixed, points - fixed, strict=True)]
        )
        alarm = None if outputs.alarm is None else outputs.alarm + linear[:, -1]
        return Outputs(outputs.scores + linear[:, : outputs.scores.shape[2]], outputs.logits, alarm)

    return View(forward, "estimates", "gradients estimated from scores", real.votes)


def _linear_term(real: View, target: Target, threat: Threat, point: Tensor, offset: Tensor) -> Tensor:
    """How the scores and the alarm of one point change with `offset`, judged by moving one tile at a time."""
    grid, seed = probe_grid(point.shape), draw_seed()
    numbers = torch.arange(math.prod(grid), device=point.device)
    tile_of = functional.interpolate(numbers.view(1, *grid).float(), size=point.shape[1:]).long()[0]
    moves = NORMS[threat.norm].probe_moves(point[None], threat.eps)[0]

    @torch.no_grad()
    def readings(probes: Tensor) -> Tensor:
        with seeded(seed) if target.randomized else nullcontext():  # both ends of a slope face the same draw
            scores, _, alarm, _ = real.forward(probes, 1)
        return scores.mean(0) if alarm is None else torch.cat([scores.mean(0), alarm.mean(0)[:, None]], 1)

    changes = []
    for part in target.batches(len(numbers)):
        probes = torch.where(tile_of == numbers[part].view(-1, 1, 1, 1), point + moves, point)
        changes.append(
            readings(probes) - readings(point.expand_as(probes).clone() if target.randomized else point[None])
        )
    # Each tile's change is shared among its values as the least-squares solution would.
    sums = point.new_zeros(len(numbers))
    along = sums.index_add(0, tile_of.flatten(), (moves * offset).flatten())
    squares = sums.index_add(0, tile_of.flatten(), moves.square().flatten())
    return (along / squares.clamp_min(1e-20)) @ torch.cat(changes).to(along)
