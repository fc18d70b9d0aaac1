"""Points that an image file can hold: every value is one of the 256 levels, and the point is still in its ball."""

import math

from torch import Tensor

from rvbench.core.threat import Threat

LEVELS = 255

_POWERS = {"linf": 1, "l1": 1, "l2": 2}  # a distance in levels is a whole number once it is raised to this power


def reachable(threat: Threat) -> Threat:
    """The smallest ball that has the same 8-bit points. In Linf, 0.1 becomes 25/255."""
    if threat.norm not in _POWERS:
        return threat
    return Threat(threat.norm, min(threat.eps, _budget(threat) ** (1 / _POWERS[threat.norm]) / LEVELS))


def _budget(threat: Threat) -> int:
    return math.floor((threat.eps * LEVELS) ** _POWERS[threat.norm] * (1 + 1e-9))


def rounded(points: Tensor, x: Tensor, threat: Threat) -> Tensor:
    """8-bit points in the ball, near `points`, which must be in its `reachable` part."""
    delta = (points - x) * LEVELS
    moves = delta.sign() * _shared_levels(delta.abs(), threat) if threat.norm in ("l1", "l2") else delta.round()
    return x.where(moves == 0, ((x * LEVELS).round() + moves).clamp(0, LEVELS) / LEVELS)


def _shared_levels(sizes: Tensor, threat: Threat) -> Tensor:
    """Every move is rounded down, and those that gain most from it are rounded up for as long as the radius lasts."""
    power, flat = _POWERS[threat.norm], sizes.flatten(1)
    upper = (flat - 1e-3).ceil().long()
    lower = (upper - 1).clamp(min=0)
    order = (flat / (lower + 0.5) if power == 2 else flat - lower).argsort(dim=1, descending=True, stable=True)
    spent = (lower**power).sum(1, keepdim=True) + (upper**power - lower**power).gather(1, order).cumsum(1)
    fits = spent <= _budget(threat)
    return upper.where(fits.scatter(1, order, fits), lower).view(sizes.shape).to(sizes)
