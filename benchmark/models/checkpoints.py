"""Checkpoints as people save them, read without running any of their code."""

import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rvbench.core.errors import Finding, UserError
from rvbench.models.file_types import checked_start, truncated

STATE_KEYS = ("state_dict", "model_state_dict", "model", "net", "model_state", "network", "weights")

# Those of the saved epoch come first: the best so far may belong to other weights.
ACCURACY_KEYS = tuple(
    f"{prefix}{name}"
    for prefix in ("clean_", "test_", "val_", "", "best_", "best_test_", "best_val_")
    for name in ("acc", "accuracy", "acc1", "prec1", "top1")
)


class Checkpoint(NamedTuple):
    state: Mapping[str, Any]
    accuracy: float | None  # as a fraction
    findings: tuple[Finding, ...] = ()


def read_checkpoints(weights: Path) -> list[Checkpoint]:
    """FILE, or FILE:KEY for one of several state dicts in it. There are several only for an ensemble's members."""
    path, key = _file_and_key(weights)
    content, notes = _read(path)
    states = dict(_states_in(content))
    if key:  # a recorded accuracy may be that of the others
        return [Checkpoint(_chosen(key, states, path), None)]
    if _are_members(states):
        return [Checkpoint(states[key], None) for key in sorted(states, key=lambda key: (len(key), key))]
    if not isinstance(content, Mapping):
        choice = f", or choose one as in --weights {path}:{next(iter(states))}" if states else ""
        raise UserError(f"{path} holds a {type(content).__name__}, not a state dict. Save model.state_dict(){choice}.")
    key = _usual_key(content, states, path)
    others = [other for other in states if other != key and _is_alternative(other, states[other], states[key])]
    message = (
        f"{path} holds several sets of weights. Those {f'under {key}' if key else 'at its top level'} were taken, and "
        f"not {', '.join(others)}. Choose with --weights {path}:KEY."
    )
    findings = (Finding("weights_chosen", message),) if others else ()
    return [Checkpoint(states[key], _recorded_accuracy(notes), findings)]


def under_prefix(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    start = f"{prefix}."
    return {name.removeprefix(start): value for name, value in state.items() if str(name).startswith(start)}


def _file_and_key(weights: Path) -> tuple[Path, str]:
    file, _, key = str(weights).rpartition(":")
    return (Path(file), key) if not weights.exists() and Path(file).is_file() else (weights, "")


def _read(path: Path) -> tuple[Any, Mapping[str, Any]]:
    """What the file holds, and the notes that were saved with it."""
    start = checked_start(path)
    if start[8:9] == b"{":
        return _read_safetensors(path)
    if not start.startswith((b"PK\3\4", b"\x80")):
        raise UserError(
            f"{path} is truncated, or is neither safetensors nor a PyTorch checkpoint: it starts with {start[:24]!r}. "
            "Give the file that torch.save(model.state_dict(), file) wrote."
        )
    content = _unpickle(path)
    return content, content if isinstance(content, Mapping) else {}


def _read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            state = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
            return state, file.metadata() or {}
    except SafetensorError as error:
        raise truncated(path, error) from None


class _Inert:
    """Stands in for harmless things that training scripts save beside the weights, such as their arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        pass


def _numpy_scalar(dtype: _Inert, data: bytes) -> Any:
    return np.frombuffer(data, code)[0].item() if re.fullmatch(r"[fiu][1248]", code := dtype.arguments[0]) else None


_STAND_INS: list[Any] = [
    *((_Inert, name) for name in ("argparse.Namespace", "types.SimpleNamespace", "numpy.dtype", "numpy.ndarray")),
    *((_Inert, f"{home}.{kind}Path") for home in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
    *((_Inert, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_numpy_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]


def _unpickle(path: Path) -> Any:
    try:
        with (
            path.open("rb") as file,
            warnings.catch_warnings(action="ignore"),
            torch.serialization.safe_globals(_STAND_INS),
        ):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        named = re.search(r"GLOBAL (\S+)", str(error))
        if "TorchScript" in str(error):
            cause = "is a TorchScript program, not a state dict"
        elif named:
            cause = (
                f"holds a pickled Python object ({named[1]}), as when a whole model is saved. Loading that could run "
                "any code, so it is never done"
            )
        elif isinstance(error, pickle.UnpicklingError):
            cause = "is a pickle that cannot be read safely, or is damaged"
        else:
            raise truncated(path, str(error).partition(". ")[0] or type(error).__name__) from None
        raise UserError(
            f"{path} {cause}. If you trust it, load it yourself and save the weights alone, with "
            "torch.save(model.state_dict(), file)."
        ) from None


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

    is_named_so = re.search(r"(?<![a-z])(ema|swa)|averag|shadow", key.lower())
    return bool(is_named_so or (shapes(taken) and shapes(taken) <= shapes(other)))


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
