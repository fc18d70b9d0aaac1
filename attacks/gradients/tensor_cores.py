"""Any attack on a GPU's tensor cores, without losing the successes that rounding alone would make or undo."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from rvbench.attacks.gradients.goals import Goal
from rvbench.attacks.gradients.views import plain_view, rounding_error, slope_of
from rvbench.core.devices import attempt, has_tf32
from rvbench.core.precision import tensor_float32, true_float32
from rvbench.core.seeds import seeded
from rvbench.core.target import Ledger, Target
from rvbench.core.threat import Threat

Search = Callable[[Target, Tensor, Tensor], Tensor]  # from images and labels to points

_TRIAL_IMAGES = 24
_MOST_ERROR = 0.05  # of what one step gains


def on_tensor_cores(search: Search, target: Target, x: Tensor, y: Tensor, threat: Threat, *, confirm: bool) -> Tensor:
    """Search in TF32 where a trial shows that it is fine enough, and otherwise in float32.

    An attack may stop at a point that fools the model in TF32 alone. With `confirm`, such images are attacked again.
    """
    rounding = _rounding(target, x, y, threat) if has_tf32(x.device) else None
    if rounding is None:
        with true_float32(x.device):
            return search(target, x, y)
    target.note("tf32", "Searched in TF32. Every point is scored in float32.")
    with tensor_float32(x.device):
        points = search(replace(target, rounding=rounding), x, y)
    # A randomised model is scored on fresh draws, so no point of it is on a boundary.
    if confirm and not target.randomized and len(rows := _near_misses(target, points, y, rounding)):
        with true_float32(x.device):
            points[rows] = search(target, x[rows], y[rows])
    return points


def _rounding(target: Target, x: Tensor, y: Tensor, threat: Threat) -> float | None:
    view, rows = plain_view(replace(target, ledger=Ledger())), slice(min(_TRIAL_IMAGES, target.batch_size))
    with seeded("tensor cores"):
        points = threat.random_point(x[rows])
    slopes = []
    for precision in (true_float32, tensor_float32):
        with precision(x.device):
            slopes.append(attempt(lambda: slope_of(view, Goal(), points, y[rows])))
    exact, rough = slopes
    return rounding_error(exact, rough, threat, _MOST_ERROR) if exact and rough else None


@torch.no_grad()
def _near_misses(target: Target, points: Tensor, y: Tensor, rounding: float) -> Tensor:
    """The rows that float32 finds short of success by no more than rounding."""
    view = plain_view(target)
    with true_float32(points.device):
        parts = [Goal().margin(view.forward(points[part], 1), y[part])[0] for part in target.batches(len(y))]
    margins = torch.cat(parts)
    return ((margins <= 0) & (margins > -rounding)).nonzero().flatten()
