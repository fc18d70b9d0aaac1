"""Files of torch.export.save. torch's reader unpickles parts of them, so it is handed a copy without those."""

import io
import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from rvbench.core.errors import UserError
from rvbench.models.exported import Exported
from rvbench.models.file_types import checked_start
from rvbench.models.tracebacks import describe_error

GRAPH = "models/model.json"
INDEXES = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
RAW = re.compile(
    r"archive_format|archive_version|byteorder|\.data/version|data/weights/weight_\d+|data/constants/tensor_\d+"
)


class ExportedFile(Exported):
    """Keeps its archive: a program has its device written into it, and cannot be pickled for a worker."""

    def __init__(self, archive: bytes, device: str | torch.device = "cpu") -> None:
        super().__init__(_program_on(archive, str(device)))
        self.archive, self._device = archive, str(device)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.archive, torch.device(self._device))  # as a device, a worker takes it for its own

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if (device := str(fn(torch.empty(0, device=self._device)).device)) != self._device:
            self.program, self._device = _program_on(self.archive, device), device
        return self


def load_program(path: Path) -> ExportedFile:
    cure = "Write it with torch.export.save, under this version of torch."
    if not checked_start(path).startswith(b"PK\3\4"):
        raise UserError(f"{path} is not a torch.export file. {cure}")
    try:
        return ExportedFile(_without_pickles(path))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except Exception as error:  # a damaged archive can raise anything
        raise UserError(f"{path} is damaged, or is not a torch.export file ({describe_error(error)}). {cure}") from None


def _program_on(archive: bytes, device: str) -> torch.nn.Module:
    from torch.export.passes import move_to_device_pass

    program = torch.export.load(io.BytesIO(archive))
    return (program if device == "cpu" else move_to_device_pass(program, device)).module().requires_grad_(False)


def _without_pickles(path: Path) -> bytes:
    with zipfile.ZipFile(path) as original:
        members = {name.partition("/")[2]: name for name in original.namelist()}
        parts = {name: original.read(member) for name, member in members.items() if RAW.fullmatch(name)}
        tables = {name: json.loads(original.read(members[name]), object_hook=_on_cpu) for name in (GRAPH, *INDEXES)}
    for index in INDEXES:
        for name, entry in tables[index]["config"].items():
            if entry["use_pickle"] or not re.fullmatch(r"(weight|tensor)_\d+", entry["path_name"]):
                raise UserError(
                    f"{name} is stored as a pickle, which could run any code and is never loaded. Export a model of "
                    "plain tensors, or build it in a function of your own."
                )
    parts |= {name: json.dumps(table).encode() for name, table in tables.items()}
    parts["data/sample_inputs/model.pt"] = b""  # a pickle, and not needed
    with zipfile.ZipFile(copy := io.BytesIO(), "w") as archive:
        for name, content in parts.items():
            archive.writestr(zipfile.ZipInfo(f"model/{name}"), content)
    return copy.getvalue()


def _on_cpu(entry: dict[str, Any]) -> dict[str, Any]:
    """A program exported on a GPU must load on a machine without one."""
    return {"type": "cpu", "index": None} if entry.keys() == {"type", "index"} else entry
