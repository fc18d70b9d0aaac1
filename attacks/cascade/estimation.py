"""Gradients estimated from scores, for a model that gives none or misleading ones."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from rvbench.attacks.ascent import LossAndMargin, search
from rvbench.attacks.cascade.board import Board
from rvbench.attacks.losses import rivals

_MOST_PROBES = 3072  # larger images are probed in tiles


def probes_per_image(shape: torch.Size) -> int:
    channels, rows, columns = _grid(shape)
    return channels * rows * columns


def _grid(shape: torch.Size) -> tuple[int, int, int]:
    tile = math.ceil(math.sqrt(shape.numel() / _MOST_PROBES))
    return shape[0], math.ceil(shape[1] / tile), math.ceil(shape[2] / tile)


@torch.no_grad()
def estimated_step(board: Board, image: int) -> None:
    """Fit a linear model around the image's best point, and try the way to that model's optimum for each target."""
    x, point, y, threat = board.x[image, None], board.point[image, None], board.y[image, None], board.threat
    logits = board.real.forward(point, 1).logits[0]
    wanted = rivals(logits, y, 9)[0]
    leads = logits[0, wanted] - logits[0, y]
    slopes = _slopes(board, x, point, logits, y, wanted)

    def linear(points: Tensor, rows: Tensor) -> LossAndMargin:
        predicted = leads[rows] + ((points - point) * slopes[rows]).sum((1, 2, 3))
        return LossAndMargin(predicted, predicted)

    centres = x.expand_as(slopes).contiguous()
    optima = search(linear, threat.around(centres, exact=True), centres, [1.0, 2.0, 4.0, 8.0], stop_above=math.inf)
    ends = optima.point[optima.margin.topk(min(4, len(wanted))).indices]
    candidates = torch.cat([point.lerp(ends, share) for share in (1.0, 0.5, 0.25)])
    images = torch.full((len(candidates),), image, device=x.device)
    for part in board.target.batches(len(candidates)):
        board.offer(images[part], candidates[part], board.measure(images[part], candidates[part]))


def _slopes(board: Board, x: Tensor, point: Tensor, logits: Tensor, y: Tensor, wanted: Tensor) -> Tensor:
    """Finite differences of each target's lead, over a step wide enough to cross a rounding stair."""
    threat, grid = board.threat, _grid(x.shape[1:])
    if threat.norm == "linf":
        ball = threat.around(x)
        moves = torch.where(ball.high - point > point - ball.low, ball.high, ball.low) - point
    else:
        moves = torch.where(point < 0.5, 1.0, -1.0) * min(0.5, max(2 * threat.eps / math.sqrt(x.numel()), 4 / 255))
    numbers = torch.arange(math.prod(grid), device=x.device)
    tile_of = functional.interpolate(numbers.view(1, *grid).float(), size=x.shape[2:]).long()
    changes = []
    for part in board.target.batches(len(numbers)):
        probes = torch.where(tile_of == numbers[part].view(-1, 1, 1, 1), point + moves, point)
        change = board.real.forward(probes, 1).logits[0] - logits
        changes.append(change[:, wanted] - change[:, y])
    # Each tile's change is shared among its pixels as the least-squares solution would.
    squares = torch.zeros_like(numbers, dtype=x.dtype).index_add_(0, tile_of.flatten(), moves.flatten().square())
    return (torch.cat(changes).float().T / squares.clamp_min(1e-20))[:, tile_of[0]] * moves
