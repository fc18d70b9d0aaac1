"""Gradients estimated from scores, for a model that gives none or misleading ones."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from rvbench.attacks.ascent import LossAndMargin, search
from rvbench.attacks.cascade.state import SearchState
from rvbench.attacks.losses import rivals
from rvbench.core.norms import NORMS

_MOST_PROBES = 3072  # larger images are probed in tiles


def probes_per_image(shape: torch.Size) -> int:
    channels, rows, columns = _grid(shape)
    return channels * rows * columns


def _grid(shape: torch.Size) -> tuple[int, int, int]:
    tile = math.ceil(math.sqrt(shape.numel() / _MOST_PROBES))
    return shape[0], math.ceil(shape[1] / tile), math.ceil(shape[2] / tile)


@torch.no_grad()
def estimated_step(state: SearchState, image: int) -> None:
    """Fit a linear model around the image's best point, and try the way to that model's optimum for each target."""
    x, point, y, threat = state.x[image, None], state.points[image, None], state.y[image, None], state.threat
    logits = state.real.forward(point, 1).logits[0]
    wanted = rivals(logits, y, 9)[0]
    leads = logits[0, wanted] - logits[0, y]
    slopes = _slopes(state, x, point, logits, y, wanted)

    def linear(points: Tensor, rows: Tensor) -> LossAndMargin:
        predicted = leads[rows] + ((points - point) * slopes[rows]).sum((1, 2, 3))
        return LossAndMargin(predicted, predicted)

    centres = x.expand_as(slopes).contiguous()
    optima = search(linear, threat.around(centres, exact=True), centres, [1.0, 2.0, 4.0, 8.0], stop_above=math.inf)
    ends = optima.point[optima.margin.topk(min(4, len(wanted))).indices]
    candidates = torch.cat([point.lerp(ends, share) for share in (1.0, 0.5, 0.25)])
    images = torch.full((len(candidates),), image, device=x.device)
    for part in state.target.batches(len(candidates)):
        state.offer(images[part], candidates[part], state.measure(images[part], candidates[part]))


def _slopes(state: SearchState, x: Tensor, point: Tensor, logits: Tensor, y: Tensor, wanted: Tensor) -> Tensor:
    """Estimate the gradient of each target's lead by finite differences, moving one tile of pixels at a time."""
    threat, grid = state.threat, _grid(x.shape[1:])
    moves = NORMS[threat.norm].probe_moves(x, point, threat.eps)
    numbers = torch.arange(math.prod(grid), device=x.device)
    tile_of = functional.interpolate(numbers.view(1, *grid).float(), size=x.shape[2:]).long()
    changes = []
    for part in state.target.batches(len(numbers)):
        probes = torch.where(tile_of == numbers[part].view(-1, 1, 1, 1), point + moves, point)
        change = state.real.forward(probes, 1).logits[0] - logits
        changes.append(change[:, wanted] - change[:, y])
    # Each tile's change is shared among its pixels as the least-squares solution would.
    squares = torch.zeros_like(numbers, dtype=x.dtype).index_add_(0, tile_of.flatten(), moves.flatten().square())
    return (torch.cat(changes).float().T / squares.clamp_min(1e-20))[:, tile_of[0]] * moves
