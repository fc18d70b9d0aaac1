"""Reading a model's file without running any of its code, and refusing the kinds that cannot be read so."""

import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from torch.serialization import get_unsafe_globals_in_checkpoint, load, safe_globals

from rvbench.core.errors import UserError
from rvbench.data.limits import check_archive_size


def refuse_programs(path: Path) -> None:
    if path.suffix.lower() == ".pt2":  # torch's reader evaluates text in it, and not only its pickles
        raise runs_code(path, "is a program of torch.export", "torch.export.load({})")
    if path.suffix.lower() == ".onnx":
        raise UserError(
            f"{path} is an ONNX file, and attacks need a PyTorch model. Convert it in a function of your own, as with "
            f"`def build(): return onnx2torch.convert({str(path)!r})`, and give that as --model FILE.py:build."
        )


def runs_code(path: Path, what: str, call: str = "torch.load({}, weights_only=False)") -> UserError:
    return UserError(
        f"{path} {what}. Loading that could run any code, so rvbench never does. If you trust the file, write a "
        f"function that returns the model from `{call.format(repr(str(path)))}`, and give it as --model FILE.py:NAME, "
        "without --weights."
    )


def read_file(path: Path) -> tuple[Any, Mapping[str, Any]]:
    """What the file holds, and the notes that were saved with it."""
    refuse_programs(path)
    try:
        with path.open("rb") as file:
            start = file.read(40)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    try:
        return _read_safetensors(path) if path.suffix.lower() == ".safetensors" else _read_pickle(path)
    except UserError:
        raise
    except Exception:  # a damaged file can raise anything
        raise UserError(
            f"{path} cannot be read safely, as a file of torch.save or as FILE.safetensors. It starts with {start!r}. "
            "If it is empty, truncated or an HTML page, download it again, and for a Git LFS pointer run `git lfs "
            "pull`. If it is whole and you trust it, load it yourself and save only its state_dict with torch.save."
        ) from None


def _read_safetensors(path: Path) -> tuple[Any, Mapping[str, Any]]:
    _check_size(path.stat().st_size, path)
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata() or {}  # noqa: SIM118


def _read_pickle(path: Path) -> tuple[Any, Mapping[str, Any]]:
    names = _USUAL_OBJECTS
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _check_size(sum(member.file_size for member in archive.infolist()), path)
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise runs_code(path, "is a TorchScript program", "torch.jit.load({})")
        names = get_unsafe_globals_in_checkpoint(path)
    _check_size(path.stat().st_size, path)
    stand_ins: list[Any] = [(_numpy_scalar if name.endswith("multiarray.scalar") else Unbuilt, name) for name in names]
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"), safe_globals(stand_ins):
        content = load(file, map_location="cpu", weights_only=True)
    return content, content if isinstance(content, Mapping) else {}


def _check_size(size: int, path: Path) -> None:
    check_archive_size(size, path, "Save the model's weights alone, or load them in your own function.")


class _CountsAsDict(type):
    """torch's reader sets items only where the type equals dict, and many trainers keep settings in a subclass."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is dict

    __hash__ = type.__hash__


class Unbuilt(list[Any], metaclass=_CountsAsDict):
    """Stands in for any object in a pickle, such as a trainer's settings. It only keeps what it is handed."""

    def __new__(cls, *arguments: Any) -> "Unbuilt":
        made = super().__new__(cls)
        vars(made).update(arguments=arguments, entries={}, state=None)
        return made

    def __init__(self, *arguments: Any) -> None:
        self.arguments: tuple[Any, ...]
        self.entries: dict[Any, Any]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def __setstate__(self, state: Any) -> None:
        self.state = state
        self.entries.update(state if isinstance(state, dict) else {})

    def __hash__(self) -> int:  # type: ignore[override]  # it may be a key
        return id(self)

    def numbers(self) -> list[float]:
        """Those of a numpy array, and none for any other object."""
        match self.state:
            case (_, _, Unbuilt() as dtype, _, bytes() as data):
                return _numpy_values(dtype, data)
        return []


def _numpy_values(dtype: Unbuilt, data: bytes) -> list[float]:
    return np.frombuffer(data, code).tolist() if re.fullmatch(r"[fiu][1248]", code := dtype.arguments[0]) else []


def _numpy_scalar(dtype: Unbuilt, data: bytes) -> float | None:
    return next(iter(_numpy_values(dtype, data)), None)


# torch cannot list the objects in a file of its older format, which is no zip archive.
_USUAL_OBJECTS = [
    *("argparse.Namespace", "types.SimpleNamespace", "collections.defaultdict", "numpy.dtype", "numpy.ndarray"),
    *(f"{home}.{kind}Path" for home in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
]
