"""Checkpoints as people save them, read without running any of their code."""

import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rvbench.core.errors import UserError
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


def read_checkpoint(path: Path) -> Checkpoint:
    start = checked_start(path)
    if start[8:9] == b"{":
        return _read_safetensors(path)
    if not start.startswith((b"PK\3\4", b"\x80")):
        raise UserError(
            f"{path} is truncated, or is neither safetensors nor a PyTorch checkpoint: it starts with {start[:24]!r}. "
            "Give the file that torch.save(model.state_dict(), file) wrote."
        )
    content = _unpickle(path)
    state = _state_in(content, path)
    return Checkpoint(state, _recorded_accuracy(content))


def _read_safetensors(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "pt") as file:
            state = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
            return Checkpoint(state, _recorded_accuracy(file.metadata() or {}))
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


def _state_in(content: Any, path: Path) -> Mapping[str, Any]:
    if not isinstance(content, Mapping):
        raise UserError(f"{path} holds a {type(content).__name__}, not a state dict. Save model.state_dict().")
    for key in STATE_KEYS:
        if isinstance(content.get(key), Mapping) and _holds_weights(content[key]):
            return _state_in(content[key], path)
    inner = [key for key, value in content.items() if isinstance(value, Mapping) and _has_tensors(value)]
    if len(inner) == 1 and not _has_tensors(content):
        return content[inner[0]]
    if not _has_tensors(content):
        raise UserError(
            f"{path} has {'several state dicts' if inner else 'no state dict'} among its keys "
            f"({', '.join(map(str, content)):.200}). Save the one to use alone, or under 'state_dict'."
        )
    return content


def _has_tensors(content: Mapping[str, Any]) -> bool:
    return any(isinstance(value, Tensor) and value.numel() > 1 for value in content.values())


def _holds_weights(content: Mapping[str, Any]) -> bool:
    return _has_tensors(content) or any(isinstance(content.get(key), Mapping) for key in STATE_KEYS)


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
