"""A pass that also sees the branches which a model did not take, while every value stays as it is.

Early exits, routers, chains of models and sparsifiers all choose between tensors by a comparison or an argmax. Each
such result is treated as uncertain, the more so the closer it was. A choice for a whole image is followed down every
branch, so that a search can aim at the branch that is easiest both to reach and to fool. Where each element has a
choice of its own, the result gets the gradient of its expectation.
"""

from collections.abc import Callable
from functools import reduce
from itertools import product
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rvbench.attacks.gradients.goals import Outputs
from rvbench.attacks.gradients.repair import THRESHOLDS, WithGradientOf, acts_on_original
from rvbench.core.devices import attempt

# The log odds of a comparison that is as clear as the mean one, where an image has few of them and where it has many.
_SHARP, _SOFT = 10.0, 2.0
_MOST_OUTCOMES = 16
_RESHAPING = {"view", "reshape", "unsqueeze", "squeeze", "expand", "expand_as", "view_as", "flatten", "getitem"}


class _Outcome(NamedTuple):
    value: Tensor
    chance: Tensor  # with one axis, of each image; otherwise of each element


class Choices(TorchFunctionMode):
    """Active for one pass over so many `images`. Afterwards `count` says how many tensors were chosen."""

    def __init__(self, images: int) -> None:
        super().__init__()
        self.images, self.count = images, 0
        self._uncertain: dict[int, tuple[Tensor, list[_Outcome]]] = {}  # the tensor is kept so that its id is too

    def with_branches(self, outputs: Outputs) -> Outputs:
        """The scores of every branch, with how far each is from being taken, if they could be followed to the end."""
        if id(outputs.scores) not in self._uncertain or len(outputs.scores) > 1:
            return outputs
        values, chances = zip(*self._uncertain[id(outputs.scores)][1], strict=True)
        barred = -torch.stack(chances).clamp(1e-35, 1 - 1e-6).logit() / _SHARP
        return outputs._replace(scores=torch.cat(values), barred=barred)

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        result = func(*args, **kwargs)
        if name != "__getitem__" and acts_on_original(name):
            return result
        name, chosen = name.strip("_"), result[1] if name == "max" and isinstance(result, tuple) else result
        if not isinstance(chosen, Tensor) or not chosen.ndim or id(chosen) in self._uncertain:
            return result
        if not (outcomes := attempt(lambda: self._outcomes(name, func, args, kwargs, chosen))):
            return result
        if outcomes[0].chance.numel() == self.images:
            outcomes = [_Outcome(value, chance.flatten()) for value, chance in outcomes]
        self.count += chosen.requires_grad
        if chosen.requires_grad and outcomes[0].chance.ndim > 1:
            return WithGradientOf.apply(chosen, sum(chance * value.nan_to_num(0, 0, 0) for value, chance in outcomes))
        self._uncertain[id(chosen)] = chosen, outcomes
        return result

    def _outcomes(self, name: str, func: Callable, args: tuple, kwargs: dict, result: Tensor) -> list[_Outcome]:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        known = {id(each): self._uncertain[id(each)][1] for each in tensors if id(each) in self._uncertain}
        if name in THRESHOLDS and any(each.requires_grad for each in tensors):
            odds = _log_odds(THRESHOLDS[name] * (args[0] - args[1]))
            return [_Outcome(torch.full_like(result, side > 0), (side * odds).sigmoid()) for side in (-1, 1)]
        if name in ("argmax", "argmin", "max") and not result.is_floating_point():
            axis = args[1] if len(args) > 1 else kwargs["dim"]
            wins = _winning(args[0], known.get(id(args[0])), -1 if name == "argmin" else 1, axis)
            return [_Outcome(torch.full_like(result, index), each.view_as(result)) for index, each in enumerate(wins)]
        if not known or prod(map(len, known.values())) > _MOST_OUTCOMES:
            return []

        def given(replaced: dict[int, Tensor]) -> Tensor:
            changed, named = tree_map_only(Tensor, lambda each: replaced.get(id(each), each), (args, kwargs))
            return func(*changed, **named)

        outcomes = []
        for together in product(*known.values()):
            value = given({key: each.value for key, each in zip(known, together, strict=True)})
            chances = [each.chance for each in together]
            if chances[0].ndim > 1 and name in _RESHAPING:
                chances = [given({id(args[0]): chances[0].expand_as(args[0])})]
            chance = reduce(torch.mul, chances)
            if value.shape != result.shape or (
                chance.ndim > 1 and torch.broadcast_shapes(chance.shape, value.shape) != value.shape
            ):
                return []
            outcomes.append(_Outcome(value, chance))
        return outcomes


def _log_odds(distance: Tensor) -> Tensor:
    """Of a comparison. A threshold may be infinite."""
    scale = distance.detach().abs().nan_to_num(0.0, 0.0).mean([0, *range(2, distance.ndim)], keepdim=True)
    sharpness = _SHARP if distance[0].numel() <= _MOST_OUTCOMES else _SOFT
    return (sharpness * distance.clamp(-1e10, 1e10) / scale.clamp_min(1e-10)).clamp(-60, 60)


def _winning(scores: Tensor, flags: list[_Outcome] | None, sign: int, axis: int) -> tuple[Tensor, ...]:
    """The chance that each index along `axis` has the highest of `sign * scores`. Among `flags`, the first one wins."""
    if scores.shape[axis] > _MOST_OUTCOMES or not (scores.requires_grad or (flags and flags[0].chance.ndim > 1)):
        return ()
    if scores.requires_grad:
        ranked = (sign * scores).movedim(axis, -1)
        gap = ranked.detach().topk(2).values.diff().abs().mean()
        return (_SHARP * ranked / gap.clamp_min(1e-30)).softmax(-1).unbind(-1)
    values, chances = (torch.stack(each).movedim(axis % scores.ndim + 1, -1) for each in zip(*flags or (), strict=True))
    is_high = (values > 0) == (sign > 0)
    holds, fails = (chances * is_high).sum(0), (chances * ~is_high).sum(0)
    return (holds * torch.cat([torch.ones_like(fails[..., :1]), fails[..., :-1]], -1).cumprod(-1)).unbind(-1)
