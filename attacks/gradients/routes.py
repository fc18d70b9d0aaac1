"""Branches that a model does not even compute, as behind `x[is_hard]` or a Python `if`.

A route is one option for each choice that the model makes for an image. The model runs once for every route, with those
options forced on all images, and how far each choice was from them says how far the route is from being taken.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rvbench.attacks.gradients.choices import MOST_OUTCOMES, SHARP, option_leads
from rvbench.attacks.gradients.goals import Outputs
from rvbench.attacks.gradients.views import View
from rvbench.core.devices import attempt
from rvbench.core.target import Ledger

Route = tuple[int | None, ...]  # None leaves a choice to the model

_MOST_CHOICES = 32  # on one route, which also ends a loop that a forced choice keeps going
_MOST_TRIALS = 200  # passes that look for routes


class _Pass(NamedTuple):
    scores: Tensor
    leads: list[Tensor]  # for each choice, (images, options)
    calls: int  # of torch


class _Forced(TorchFunctionMode):
    """Choices beyond the end of `route` take their first option."""

    def __init__(self, route: Route, images: int, alone: bool) -> None:
        super().__init__()
        self.route, self.images, self.alone = route, images, alone
        self.leads: list[Tensor] = []
        self.calls = 0

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self.calls += 1
        result = func(*args, **(kwargs or {}))
        leads = option_leads(func, args, kwargs or {}, result, self.images)
        # In a batch, a single value is a check of all images, even if the batch happens to hold only one.
        if leads is None or leads[..., 0].numel() != self.images or not (self.alone or leads.ndim > 1):
            return result
        if (place := len(self.leads)) == _MOST_CHOICES:
            raise RuntimeError("Too many choices to follow.")
        self.leads.append(leads.reshape(self.images, -1))
        if (option := self.route[place] if place < len(self.route) else 0) is None:
            return result
        if isinstance(result, Tensor):
            return torch.full_like(result, option)
        values = args[0].reshape(self.images, -1)[:, option].view_as(result.values)
        return type(result)((values, torch.full_like(result.indices, option)))


def route_view(plain: View, ledger: Ledger, probe: Tensor, followed: int, *, alone: bool) -> View | None:
    """None if there are too many routes, or if the `followed` branches of a single pass show as much.

    With `alone`, each image goes through the model by itself, as a model that loops over its images needs.
    """

    def parts(points: Tensor) -> tuple[Tensor, ...]:
        return points.split(1 if alone else len(points))

    def run(points: Tensor, route: Route) -> _Pass:
        non_finite = ledger.non_finite  # a branch need not be finite on images that do not take it
        try:
            with _Forced(route, len(points), alone) as forced:
                return _Pass(plain.forward(points, 1).scores, forced.leads, forced.calls)
        finally:
            ledger.non_finite = non_finite

    @cache
    def trial(route: Route) -> _Pass | None:
        if trial.cache_info().currsize > _MOST_TRIALS:
            raise RuntimeError("Too many routes to follow.")
        found = attempt(partial(run, parts(probe)[0], route))
        if found is None or not found.scores.requires_grad:  # a final decision gives only constants
            return None
        return _Pass(found.scores.detach(), [each.detach() for each in found.leads], found.calls)

    routes = list(islice(_routes(trial, ()), MOST_OUTCOMES + 1))
    # What the probe's pass has followed, another batch may skip in Python.
    skips = len({found.calls for found in map(trial, routes) if found}) > 1
    if not 1 < len(routes) <= MOST_OUTCOMES or (len(routes) <= followed and not skips):
        return None
    scales = [
        torch.cat([_forced_leads(run(part, route), route).detach() for part in parts(probe)]).abs().nan_to_num(0, 0)
        for route in routes
    ]
    sharpness = [SHARP / each.mean(0).clamp_min(1e-10) for each in scales]

    def every_route(points: Tensor) -> tuple[Tensor, Tensor]:
        passes = [run(points, route) for route in routes]
        against = [
            (-sharp * _forced_leads(each, route)).clamp(-1e4, 1e4).logsumexp(1) / SHARP
            for each, route, sharp in zip(passes, routes, sharpness, strict=True)
        ]
        return torch.cat([each.scores for each in passes]), torch.stack(against)

    def forward(points: Tensor, draws: int) -> Outputs:
        # A choice that cannot be forced may give this batch other routes than the probe had.
        if (found := attempt(lambda: list(map(every_route, parts(points))))) is None:
            return plain.forward(points, draws)
        scores, barred = (torch.cat(each, 1) for each in zip(*found, strict=True))
        with torch.no_grad():
            return plain.forward(points, draws)._replace(scores=scores, barred=barred)

    return View(forward, "branches", "every branch of the model's choices", error=plain.error)


def _routes(trial: Callable[[Route], _Pass | None], start: Route) -> Iterator[Route]:
    """Those that begin with `start`."""
    if (first := trial(start)) is not None and len(first.leads) == len(start):
        yield start
        return
    # A pass may fail only because of the option that it took, as at an assertion.
    options = range(first.leads[len(start)].shape[1] if first else 2)
    working = {option: found for option in options if (found := trial((*start, option)))}
    if first and len(working) == len(options) and all(each.scores.equal(first.scores) for each in working.values()):
        yield from _routes(trial, (*start, None))  # such as the index that comes with a maximum
    else:
        for option in working:
            yield from _routes(trial, (*start, option))


def _forced_leads(run: _Pass, route: Route) -> Tensor:
    """(images, choices), above 0 where the model would have chosen so itself."""
    return torch.stack([each[:, at] for each, at in zip(run.leads, route, strict=True) if at is not None], 1).float()
