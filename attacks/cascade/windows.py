"""Random search on square windows, from scores alone (after Andriushchenko et al., 2020).

Unlike the original it can start from any point, and never spends a query on a proposal that changes nothing.
"""

import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from rvbench.attacks.ascent import geometric_steps
from rvbench.attacks.cascade.state import SearchState
from rvbench.core.norms import NORMS
from rvbench.core.threat import per_image


def shrinking_areas(queries: int, first: float, last: float) -> list[float]:
    """Each query's window as a share of the image, falling geometrically."""
    return geometric_steps(queries, first, last)


def fine_areas(queries: int) -> list[float]:
    return shrinking_areas(queries, 0.015, 0.002)


def stripes(state: SearchState, images: Tensor) -> Tensor:
    x, threat = state.x[images], state.threat
    columns = torch.randn_like(x[:, :, :1]).sign().expand_as(x)
    return NORMS[threat.norm].corner(x, columns, threat.eps)


@torch.no_grad()
def window_search(state: SearchState, images: Tensor, start: Tensor, areas: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Search from `start` and keep any improvement in `state`. Returns the last points and their margins."""
    points, margins = start.clone(), start.new_empty(len(start))
    for part in state.target.batches(len(images)):
        points[part], margins[part] = _search_batch(state, images[part], points[part], areas)
    state.offer(images, points, margins)
    return points, margins


@torch.no_grad()
def parallel_window_search(state: SearchState, images: Tensor, areas: Sequence[float], together: int) -> None:
    """Improve the best points in few calls: try several windows at once, and then all the changes that helped."""
    x, propose = state.x[images], NORMS[state.threat.norm].window_proposal

    def offer(candidates: Tensor) -> Tensor:
        owners = images.repeat(len(candidates) // len(images))
        margins = torch.cat([state.measure(owners[p], candidates[p]) for p in state.target.batches(len(owners))])
        state.offer(owners, candidates, margins)
        return margins

    for first in range(0, len(areas) if len(images) else 0, together):
        points, before = state.points[images], state.margins[images]
        tried = [
            propose(x, points, _window(points, area), state.threat.eps) for area in areas[first : first + together]
        ]
        helped = offer(torch.cat(tried)).view(len(tried), -1) > before
        changes = sum((each - points) * per_image(kept) for each, kept in zip(tried, helped, strict=True))
        offer(state.threat.project(points + changes, around=x))


def _search_batch(state: SearchState, images: Tensor, start: Tensor, areas: Sequence[float]) -> tuple[Tensor, Tensor]:
    final, final_margins = start.clone(), state.measure(images, start)
    rows, x = torch.arange(len(images), device=images.device), state.x[images]
    points, margins = start.clone(), final_margins.clone()
    propose = NORMS[state.threat.norm].window_proposal
    for query, area in enumerate(areas):
        proposal = propose(x, points, _window(points, area), state.threat.eps)
        proposed = state.measure(images[rows], proposal)
        # Ties are accepted, so that the search can cross the plateaus of a rounded or saturated model.
        points, margins = torch.where(per_image(proposed >= margins), proposal, points), torch.fmax(proposed, margins)
        if query % 8 == 7 and not (active := ~(margins > state.stop_above)).all():
            final[rows], final_margins[rows] = points, margins
            rows, x, points, margins = rows[active], x[active], points[active], margins[active]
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
