"""The file that holds a trained defense: safetensors, with a JSON description of how it was made."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from rvbench.core.errors import UserError
from rvbench.core.files import atomic_write, in_clone
from rvbench.core.fingerprint import tensor_digest
from rvbench.core.privacy import without_paths

WEIGHTS_VERSION = 1
SHIPPED = Path(__file__).with_name("shipped")


def shipped_file(name: str) -> Path:
    """The package has the weights of `quick`, and the clone's folder weights/ has the larger ones."""
    packaged = SHIPPED / name
    return packaged if packaged.exists() else (in_clone("weights") or SHIPPED) / name


def _checksum(tensors: dict[str, Tensor]) -> str:
    return tensor_digest(tensors[name] for name in sorted(tensors))


def write_weights(path: Path, model: nn.Module, description: dict[str, Any]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in model.state_dict().items()}
    header = {"version": WEIGHTS_VERSION, "sha256": _checksum(tensors), **without_paths(description)}
    with atomic_write(path) as file:
        file.write(save(tensors, {"rvbench": json.dumps(header)}))


def read_weights(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            header = (file.metadata() or {}).get("rvbench")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None
    except SafetensorError as error:
        with path.open("rb") as raw:
            is_safetensors = raw.read(9)[8:] == b"{"
        cause = "is truncated or damaged" if is_safetensors else "is a foreign or truncated file, not rvbench weights"
        raise UserError(f"{path} {cause} ({error}). `rvbench train` writes such files.") from None
    if header is None:
        raise UserError(f"{path} is a foreign checkpoint, not written by `rvbench train`. Load it with --model.")
    description = json.loads(header)
    if description["version"] > WEIGHTS_VERSION:
        raise UserError(f"{path} was written by a newer rvbench (format {description['version']}). Upgrade to read it.")
    if description["sha256"] != _checksum(tensors):
        raise UserError(f"{path} is damaged: its weights do not match their checksum. Copy or train it again.")
    return tensors, description
