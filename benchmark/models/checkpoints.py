"""Checkpoints as people save them, read without running any of their code."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rvbench.core.errors import UserError
from rvbench.models.model_files import Unbuilt, read_file, runs_code

TOP_LEVEL = "."  # the key that chooses the tensors which lie under no key
STATE_KEYS = ("state_dict", "model_state_dict", "model", "net", "model_state", "network", "weights")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa)|averag|shadow")

# Those of the saved epoch come first: the best so far may belong to other weights.
ACCURACY_KEYS = tuple(
    f"{prefix}{name}"
    for prefix in ("clean_", "test_", "val_", "", "best_", "best_test_", "best_val_")
    for name in ("acc", "accuracy", "acc1", "prec1", "top1")
)


class Checkpoint(NamedTuple):
    state: Mapping[str, Any]
    accuracy: float | None  # as a fraction
    content: Any  # all that the file holds


def read_checkpoints(weights: Path) -> list[Checkpoint]:
    """FILE, or FILE:KEY for one of several state dicts in it. There are several only for an ensemble's members."""
    path, key = _file_and_key(weights)
    content, notes = read_file(path)
    states = dict(_states_in(content))
    whole = {**notes, **content} if isinstance(content, Mapping) else content
    if key:  # of several, a recorded accuracy may be that of another
        accuracy = _recorded_accuracy(notes) if len(states) == 1 else None
        return [Checkpoint(_chosen("" if key == TOP_LEVEL else key, states, path), accuracy, whole)]
    if _are_members(states):
        return [Checkpoint(states[key], None, whole) for key in sorted(states, key=lambda key: (len(key), key))]
    entries = content if isinstance(content, Mapping) else {"": content}
    objects = [str(name) for name, value in entries.items() if isinstance(value, Unbuilt)]
    if (objects and not states) or ({*objects} & {*STATE_KEYS} and states.keys() == {""}):
        raise runs_code(path, "holds a Python object and no state dict, as when a whole model is saved")
    if not isinstance(content, Mapping):
        choice = f", or choose one as in --weights {path}:{next(iter(states))}" if states else ""
        raise UserError(f"{path} holds a {type(content).__name__}, not a state dict. Save model.state_dict(){choice}.")
    key = _usual_key(content, states, path)
    others = [other for other in states if other != key and _is_alternative(other, states[other], states[key])]
    unread = [name for name in objects if _AVERAGED.search(name.lower())]
    if others or unread:
        choices = " or ".join(f"--weights {path}:{each or TOP_LEVEL}" for each in (key, *others[:5]))
        cure = (
            f" {unread[0]} is a Python object; for that one, load the file in a function of your own." if unread else ""
        )
        raise UserError(f"{path} holds several sets of weights. Choose with {choices}.{cure}")
    return [Checkpoint(states[key], _recorded_accuracy(notes), whole)]


def under_prefix(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    start = f"{prefix}."
    return {name.removeprefix(start): value for name, value in state.items() if str(name).startswith(start)}


def _file_and_key(weights: Path) -> tuple[Path, str]:
    file, _, key = str(weights).rpartition(":")
    return (Path(file), key) if not weights.exists() and Path(file).is_file() else (weights, "")


def _states_in(content: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each dict or list of tensors, under the keys and indexes that lead to it, joined by dots."""
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if not isinstance(content, Mapping) or len(keys) > 5 or "param_groups" in content:  # the last is an optimiser's
        return
    if any(isinstance(value, Tensor) and value.numel() > 1 for value in content.values()):
        yield ".".join(keys), content
    for key, value in content.items():
        yield from _states_in(value, (*keys, str(key)))


def _are_members(states: Mapping[str, Mapping[str, Any]]) -> bool:
    """Whether they are a list of like networks, or are numbered like model0, model1 and model2."""
    if states.keys() == {"0", "1"}:  # a bare pair may as well be raw and averaged weights
        return False
    stem = r"((state_?dict|model|net|network|member|classifier|ensemble)s?[._]?)*"
    matches = [re.fullmatch(rf"(?P<stem>{stem})(?P<number>\d+)(?P<rest>\D*)", key, re.IGNORECASE) for key in states]
    numbers = sorted(int(match["number"]) for match in matches if match)
    are_alike = len({match and (match["stem"], match["rest"]) for match in matches}) == 1
    are_alike &= len({frozenset(state) for state in states.values()}) == 1
    return are_alike and len(numbers) > 1 and numbers[0] <= 1 and numbers[-1] - numbers[0] == len(numbers) - 1


def _usual_key(content: Mapping[str, Any], states: Mapping[str, Any], path: Path) -> str:
    usual = [key for key in states if all(part in STATE_KEYS for part in key.split("."))]
    if usual:  # the innermost, under the most usual name
        return min(usual, key=lambda key: [*map(STATE_KEYS.index, key.split(".")), len(STATE_KEYS)])
    named = [key for key, state in states.items() if all(isinstance(name, str) for name in state)]
    if "" in states or len(named) == 1:
        return "" if "" in states else named[0]
    if named:
        raise UserError(f"{path} has several state dicts ({', '.join(named):.200}). Choose with --weights {path}:KEY.")
    raise UserError(
        f"{path} has no state dict among its keys ({', '.join(map(str, content)):.200}). Save model.state_dict()."
    )


def _chosen(key: str, states: Mapping[str, Mapping[str, Any]], path: Path) -> Mapping[str, Any]:
    """A key may lead to a state dict, to a dict that holds only one, or to a prefix of the names in one."""
    if key in states:
        return states[key]
    found = list(under_prefix(states, key).values())
    for place, state in states.items():
        for prefix in dict.fromkeys([key, key.removeprefix(f"{place}.")]):
            found += filter(None, [under_prefix(state, prefix)])
    if len(found) != 1:
        known = ", ".join(filter(None, states)) or "none but its top level"
        raise UserError(f"{path} has no single state dict under {key!r}. Its state dicts are: {known:.200}.")
    return found[0]


def _is_alternative(key: str, other: Mapping[Any, Any], taken: Mapping[str, Any]) -> bool:
    """Whether it could be weights of the same model: its name says so, or it has tensors of all the same shapes."""

    def shapes(state: Mapping[Any, Any]) -> set[torch.Size]:
        return {value.shape for value in state.values() if isinstance(value, Tensor) and value.ndim > 1}

    return bool(_AVERAGED.search(key.lower()) or (shapes(taken) and shapes(taken) <= shapes(other)))


def _recorded_accuracy(content: Mapping[str, Any]) -> float | None:
    """Above 1 it is a percentage. Scripts start their best accuracy at 0, which therefore says nothing."""
    for key in ACCURACY_KEYS:
        try:
            value = float(content[key])
        except (KeyError, TypeError, ValueError, RuntimeError):
            continue
        if 0 < value <= 100:
            return value / 100 if value > 1 else value
    return None
