"""Random search on square windows, from scores alone (after Andriushchenko et al., 2020).

Unlike the original it can start from any point, and never spends a query on a proposal that changes nothing.
"""

import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from rvbench.attacks.cascade.board import Board
from rvbench.core.threat import Ball, per_image


def shrinking_areas(queries: int, first: float, last: float) -> list[float]:
    """Each query's window as a share of the image, falling geometrically."""
    return [first * (last / first) ** (query / max(1, queries - 1)) for query in range(queries)]


def stripes(board: Board, images: Tensor) -> Tensor:
    x, threat = board.x[images], board.threat
    columns = torch.randn_like(x[:, :, :1]).sign().expand_as(x)
    return (x + threat.eps * threat.direction(columns)).clamp_(0, 1)


@torch.no_grad()
def window_search(board: Board, images: Tensor, start: Tensor, areas: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Climb from `start`, and offer the results to the board. Returns the last points and their margins."""
    points, margins = start.clone(), start.new_empty(len(start))
    for part in board.target.batches(len(images)):
        points[part], margins[part] = _climb(board, images[part], points[part], areas)
    board.offer(images, points, margins)
    return points, margins


def _climb(board: Board, images: Tensor, start: Tensor, areas: Sequence[float]) -> tuple[Tensor, Tensor]:
    final, final_margins = start.clone(), board.measure(images, start)
    rows, ball = torch.arange(len(images), device=images.device), board.threat.around(board.x[images])
    points, margins = start.clone(), final_margins.clone()
    propose = _flip_window if board.threat.norm == "linf" else _add_to_window
    for query, area in enumerate(areas):
        proposal = propose(ball, points, _window(points, area), area)
        proposed = board.measure(images[rows], proposal)
        # Ties are accepted, so that the search can cross the plateaus of a rounded or saturated model.
        points, margins = torch.where(per_image(proposed >= margins), proposal, points), torch.fmax(proposed, margins)
        if query % 8 == 7 and not (standing := ~(margins > board.enough)).all():
            final[rows], final_margins[rows] = points, margins
            rows, ball, points, margins = rows[standing], ball[standing], points[standing], margins[standing]
            if not len(rows):
                break
    final[rows], final_margins[rows] = points, margins
    return final, final_margins


def _window(points: Tensor, area: float) -> tuple[slice, ...]:
    height, width = points.shape[2:]
    side = max(1, round(math.sqrt(area * height * width)))
    # It may overhang, so that pixels at the edge are reached as often as those in the middle.
    top, left = (random.randint(-(side // 2), max(0, size - (side + 1) // 2)) for size in (height, width))
    return slice(None), slice(None), slice(max(0, top), top + side), slice(max(0, left), left + side)


def _flip_window(ball: Ball, points: Tensor, window: tuple[slice, ...], area: float) -> Tensor:
    low, high = ball.low[window], ball.high[window]
    share_high = (
        (points[window] - low).mean((2, 3), keepdim=True) / (high - low).mean((2, 3), keepdim=True)
    ).nan_to_num()
    raised = torch.rand_like(share_high) >= share_high
    if points.shape[1] > 1:  # one channel is sure to move; the others are drawn freely
        free = torch.arange(points.shape[1], device=points.device).view(-1, 1, 1) != random.randrange(points.shape[1])
        raised = torch.where(free, torch.rand_like(share_high) < 0.5, raised)
    proposal = points.clone()
    proposal[window] = torch.where(raised, high, low)
    return proposal


def _add_to_window(ball: Ball, points: Tensor, window: tuple[slice, ...], area: float) -> Tensor:
    delta, threat = points - ball.x, ball.threat
    pixel_size = threat.eps / math.sqrt(delta[0].numel())
    delta[window] += 2 * pixel_size * torch.randn_like(delta[:, :, :1, :1])
    return (ball.x + threat.eps * threat.direction(delta)).clamp_(0, 1)
