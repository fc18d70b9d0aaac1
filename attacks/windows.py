"""Random search on square windows, from scores alone (after Andriushchenko et al., 2020).

Unlike the original it can start from any point, and never spends a query on a proposal that changes nothing.
"""

import math
import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rvbench.core.threat import per_image

# Both are called with the rows of the original batch that are still searched.
Measure = Callable[[Tensor, Tensor], Tensor]  # from rows and their points to the values to raise
Propose = Callable[[Tensor, Tensor, tuple[slice, ...]], Tensor]  # from rows, their points and a window to new points

_DROP_EVERY = 8  # queries; dropping rows waits for the device


@torch.no_grad()
def search_windows(
    measure: Measure, propose: Propose, start: Tensor, areas: Sequence[float], stop_above: float
) -> tuple[Tensor, Tensor]:
    """The last points and their values. `areas` has each query's window as a share of the image."""
    rows = torch.arange(len(start), device=start.device)
    final, final_values = start.clone(), measure(rows, start)
    points, values = start.clone(), final_values.clone()
    for query, area in enumerate(areas, 1):
        proposal = propose(rows, points, _window(points, area))
        proposed = measure(rows, proposal)
        # Ties are accepted, so that the search can cross the plateaus of a rounded or saturated model.
        points, values = torch.where(per_image(proposed >= values), proposal, points), torch.fmax(proposed, values)
        if query % _DROP_EVERY == 0 and not (active := ~(values > stop_above)).all():
            final[rows], final_values[rows] = points, values
            rows, points, values = rows[active], points[active], values[active]
            if not len(rows):
                break
    final[rows], final_values[rows] = points, values
    return final, final_values


def _window(points: Tensor, area: float) -> tuple[slice, ...]:
    height, width = points.shape[2:]
    side = max(1, round(math.sqrt(area * height * width)))
    # It may overhang, so that pixels at the edge are reached as often as those in the middle.
    top, left = (random.randint(-(side // 2), max(0, size - (side + 1) // 2)) for size in (height, width))
    return slice(None), slice(None), slice(max(0, top), top + side), slice(max(0, left), left + side)
