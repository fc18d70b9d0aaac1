"""Notices a gradient that is right for one part of a model and missing for another, such as a member outside torch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rvbench.attacks.gradients.goals import lead
from rvbench.attacks.gradients.views import View
from rvbench.attacks.losses import rivals
from rvbench.core.devices import attempt
from rvbench.core.model import Guarded
from rvbench.core.precision import true_float32
from rvbench.core.seeds import seeded
from rvbench.core.target import Target
from rvbench.core.threat import Threat

_IMAGES, _DIRECTIONS = 8, 4
_MOST_UNEXPLAINED = 0.03  # one minus the cosine between measured and predicted slopes


def has_partial_gradient(
    target: Target, views: Sequence[View], real: View, x: Tensor, y: Tensor, threat: Threat
) -> bool:
    """Whether the model has slopes that no view predicts. They must hold at two step sizes, which rounding's do not."""
    if isinstance(target.model, Guarded) or getattr(target.model, "surrogate", None) or not _cuts_gradient(target, x):
        return False
    x, y = x[:_IMAGES], y[:_IMAGES]
    with seeded("partial gradient"):
        starts = [threat.random_point(x) for _ in range(_DIRECTIONS)]
    centre = torch.stack(starts).mean(0)
    moves = [(start - centre) / 2 for start in starts]
    with seeded("same draw"), torch.no_grad():
        wanted = rivals(real.forward(centre, 1).logits[0], y, 1)[:, 0]

    def leads(view: View, points: Tensor) -> Tensor:
        with seeded("same draw"), true_float32(x.device):
            return lead(view.forward(points, 1).scores, y, wanted).mean(0)

    @torch.no_grad()
    def measured(size: float) -> Tensor:
        ends = ([(centre + side * move).clamp(0, 1) for side in (size, -size)] for move in moves)
        return torch.cat([leads(real, high) - leads(real, low) for high, low in ends])

    @torch.enable_grad()
    def predicted(view: View) -> Tensor:
        points = centre.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(leads(view, points).sum(), points)
        return torch.cat([(gradient * move).sum((1, 2, 3)) for move in moves])

    slopes = measured(1.0)
    limit = max(_MOST_UNEXPLAINED, 10 * _distance(slopes, measured(0.5)))
    # The scores of a voting view are not those of the real model, so their slopes say nothing about it.
    guesses = [attempt(partial(predicted, view)) for view in views if not view.votes]
    return bool(guesses) and all(guess is not None and _distance(slopes, guess) > limit for guess in guesses)


def _distance(first: Tensor, second: Tensor) -> float:
    return 1 - torch.cosine_similarity(first.double(), second.double(), dim=0, eps=1e-100).item()


class _Cuts(TorchFunctionMode):
    seen = False

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if getattr(func, "__name__", "") in ("detach", "numpy", "__array__", "tolist") and args[0].requires_grad:
            self.seen = True
        return func(*args, **(kwargs or {}))


def _cuts_gradient(target: Target, x: Tensor) -> bool:
    points = x[:1].clone().requires_grad_()
    with seeded("partial gradient"), torch.enable_grad(), _Cuts() as cuts:
        attempt(partial(target, points))
    return cuts.seen
