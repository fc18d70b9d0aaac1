"""A pass that also sees the branches which a model did not take, while every value stays as it is.

Early exits, routers, chains of models and sparsifiers all choose between tensors by a comparison or an argmax. Each
such result is treated as uncertain, the more so the closer it was. A choice for a whole image is followed down every
branch, so that a search can aim at the branch that is easiest both to reach and to fool. Where each element has a
choice of its own, the result gets the gradient of its expectation.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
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
SHARP, _SOFT = 10.0, 2.0
MOST_OUTCOMES, _MASKED = 16, 1e4
_WINNERS = {"argmax": 1, "max": 1, "topk": 1, "argmin": -1, "min": -1}  # topk only for the single highest
_RESHAPING = {"view", "reshape", "unsqueeze", "squeeze", "expand", "expand_as", "view_as", "flatten", "getitem"}


class _Outcome(NamedTuple):
    """What a tensor would be after some choices. `picks` has, for each of those, the option taken and its chance."""

    value: Tensor
    picks: dict[int, tuple[int, Tensor]]

    @property
    def chance(self) -> Tensor:
        """With one axis it is that of each image, and otherwise of each element."""
        return reduce(torch.mul, (chance for _, chance in self.picks.values()))


class Choices(TorchFunctionMode):
    """Active for one pass over so many `images`. Afterwards `count` says how many tensors were chosen.

    `deciding` counts the calls that made at most one choice for each image, whether or not they could be followed.
    """

    def __init__(self, images: int) -> None:
        super().__init__()
        self.images, self.count, self.deciding = images, 0, 0
        self._uncertain: dict[int, tuple[Tensor, list[_Outcome]]] = {}  # the tensor is kept so that its id is too

    def with_branches(self, outputs: Outputs) -> Outputs:
        """The scores of every branch, with how far each is from being taken, if they could be followed to the end."""
        _, outcomes = self._uncertain.get(id(outputs.scores), (None, []))
        if (
            not outcomes
            or len(outputs.scores) > 1
            or any(each.value.shape != outputs.scores.shape for each in outcomes)
        ):
            return outputs
        barred = -torch.stack([each.chance for each in outcomes]).clamp(1e-35, 1 - 1e-6).logit() / SHARP
        return outputs._replace(scores=torch.cat([each.value for each in outcomes]), barred=barred)

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if name in ("__get__", "__set__"):
            return func(*args, **kwargs)
        if kwargs.get("inplace") or (name != "__getitem__" and acts_on_original(name)):
            outcomes = attempt(lambda: self._followed(name, partial(_on_a_copy, func), args, kwargs))
            self._uncertain.pop(id(args[0]), None)
            if outcomes and outcomes[0].chance.ndim == 1:
                self.count += 1
                self._uncertain[id(args[0])] = args[0], outcomes
            return func(*args, **kwargs)

        result, name = func(*args, **kwargs), name.strip("_")
        self.deciding += attempt(lambda: option_leads(func, args, kwargs, result, self.images)) is not None
        chosen = result[1] if name in _WINNERS and isinstance(result, tuple) else result
        if not isinstance(chosen, Tensor) or not chosen.ndim or id(chosen) in self._uncertain:
            return result
        outcomes = attempt(lambda: self._new(name, args, kwargs, chosen) or self._followed(name, func, args, kwargs))
        if not outcomes:
            return result
        self.count += chosen.requires_grad
        if outcomes[0].chance.ndim > 1 and chosen.requires_grad:
            # A mask such as -1e9 is no value whose size could steer the choice.
            parts = (each.chance * each.value.where(each.value.abs() < _MASKED, 0) for each in outcomes)
            return WithGradientOf.apply(chosen, sum(parts))
        self._uncertain[id(chosen)] = chosen, outcomes
        return result

    def _new(self, name: str, args: tuple, kwargs: dict, result: Tensor) -> list[_Outcome]:
        """The outcomes of a choice that this call makes."""
        chances: Sequence[Tensor] = ()
        if name in THRESHOLDS and any(isinstance(each, Tensor) and each.requires_grad for each in args):
            odds = _log_odds(THRESHOLDS[name] * (args[0] - args[1]))
            chances = (-odds).sigmoid(), odds.sigmoid()
        elif name in _WINNERS and not result.is_floating_point():
            flags = self._uncertain.get(id(args[0]), (None, None))[1]
            chances = _winning(args[0], flags, _WINNERS[name], _axis(name, args, kwargs))
        shape = (-1,) if result.numel() == self.images else result.shape
        return [
            _Outcome(torch.full_like(result, option), {id(result): (option, chance.view_as(result).view(shape))})
            for option, chance in enumerate(chances)
        ]

    def _followed(self, name: str, func: Callable, args: tuple, kwargs: dict) -> list[_Outcome]:
        """The outcomes of a call on uncertain tensors: one for each way of choosing that they can all agree on."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        known = {id(each): self._uncertain[id(each)][1] for each in tensors if id(each) in self._uncertain}
        if not known or prod(map(len, known.values())) > MOST_OUTCOMES**2:
            return []

        def given(replaced: dict[int, Tensor]) -> Tensor:
            changed, named = tree_map_only(Tensor, lambda each: replaced.get(id(each), each), (args, kwargs))
            return func(*changed, **named)

        ways = [(each, picks) for each in product(*known.values()) if (picks := _agreed(each))]
        outcomes = []
        for together, picks in ways if len(ways) <= MOST_OUTCOMES else ():
            value = given({key: each.value for key, each in zip(known, together, strict=True)})
            if together[0].chance.ndim > 1 and name in _RESHAPING:
                picks = {
                    key: (option, given({id(args[0]): chance.expand_as(args[0])}))
                    for key, (option, chance) in picks.items()
                }
                picks = {
                    key: (option, chance.flatten() if chance.numel() == self.images else chance)
                    for key, (option, chance) in picks.items()
                }
            outcomes.append(_Outcome(value, picks))
            if (chance := outcomes[-1].chance).ndim > 1 and torch.broadcast_shapes(
                chance.shape, value.shape
            ) != value.shape:
                return []
        return outcomes


def option_leads(func: Callable, args: tuple, kwargs: dict, result: Any, most: int) -> Tensor | None:
    """How far each option is ahead, on the last axis, if this call makes up to `most` choices that have a gradient."""
    name = getattr(func, "__name__", "").partition(".")[0].strip("_")
    chosen = result[1] if name in _WINNERS and isinstance(result, tuple) else result
    if not (name in THRESHOLDS or name in _WINNERS) or not isinstance(chosen, Tensor) or chosen.is_floating_point():
        return None
    if not 0 < chosen.numel() <= most or not any(isinstance(each, Tensor) and each.requires_grad for each in args):
        return None
    if name in THRESHOLDS:
        distance = THRESHOLDS[name] * (args[0] - (args[1] if len(args) > 1 else kwargs["other"]))
        return torch.stack([-distance, distance], -1)
    if not 1 < args[0].numel() // chosen.numel() <= MOST_OUTCOMES:
        return None
    scores = (_WINNERS[name] * args[0]).movedim(_axis(name, args, kwargs), -1).reshape(*chosen.shape, -1)
    first, second = scores.topk(2).values.split(1, -1)
    return scores - second.where(scores == first, first)


def _axis(name: str, args: tuple, kwargs: dict) -> int:
    place = 2 if name == "topk" else 1
    return args[place] if len(args) > place else kwargs.get("dim", -1)


def _agreed(outcomes: Sequence[_Outcome]) -> dict[int, tuple[int, Tensor]]:
    """All their picks, or none if two take different options of one choice."""
    picks = {key: pick for each in outcomes for key, pick in each.picks.items()}
    return picks if all(picks[key][0] == option for each in outcomes for key, (option, _) in each.picks.items()) else {}


def _on_a_copy(func: Callable, first: Tensor, *others: Any, **named: Any) -> Tensor:
    func(copy := first.clone(), *others, **named)
    return copy


def _log_odds(distance: Tensor) -> Tensor:
    """Of a comparison. A threshold may be infinite."""
    scale = distance.detach().abs().nan_to_num(0.0, 0.0).mean([0, *range(2, distance.ndim)], keepdim=True)
    sharpness = SHARP if distance[0].numel() <= MOST_OUTCOMES else _SOFT
    return (sharpness * distance.clamp(-1e10, 1e10) / scale.clamp_min(1e-10)).clamp(-60, 60)


def _winning(scores: Tensor, flags: list[_Outcome] | None, sign: int, axis: int) -> tuple[Tensor, ...]:
    """The chance that each index along `axis` has the highest of `sign * scores`. Among `flags`, the first one wins."""
    if scores.shape[axis] > MOST_OUTCOMES or not (scores.requires_grad or (flags and flags[0].chance.ndim > 1)):
        return ()
    if scores.requires_grad:
        ranked = (sign * scores).movedim(axis, -1)
        gap = ranked.detach().topk(2).values.diff().abs().mean()
        return (SHARP * ranked / gap.clamp_min(1e-30)).softmax(-1).unbind(-1)
    values, chances = (
        torch.stack(each).movedim(axis % scores.ndim + 1, -1)
        for each in zip(*((each.value, each.chance) for each in flags or ()), strict=True)
    )
    is_high = (values > 0) == (sign > 0)
    holds, fails = (chances * is_high).sum(0), (chances * ~is_high).sum(0)
    return (holds * torch.cat([torch.ones_like(fails[..., :1]), fails[..., :-1]], -1).cumprod(-1)).unbind(-1)
