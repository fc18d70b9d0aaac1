"""What makes one model the same as another, for the keys of stored results."""

import hashlib
import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rvbench.core.fingerprint import tensor_digest
from rvbench.core.keys import digest
from rvbench.core.seeds import seeded
from rvbench.core.target import Target
from rvbench.models.named import FunctionModel, NamedModel, tensors_of


def model_key(named: NamedModel, target: Target, x: Tensor) -> str:
    """A digest of everything that decides the model's answers.

    A user can change a model without touching its weights, so theirs also covers its code, its plain attributes and
    its output on `x`.
    """
    weights = tensor_digest(tensors_of(target.model))
    if named.settings is not None:
        return digest(weights, named.settings)
    modules = list(target.model.modules())
    with seeded("identity"), torch.no_grad():
        behaviour = tensor_digest([target(x)])
    functions = [module.function for module in modules if isinstance(module, FunctionModel)]
    code = {*map(type, modules), *filter(inspect.isfunction, functions)}
    return digest(weights, behaviour, named.origin, list(map(_description, modules)), source_digests(code))


def _description(module: nn.Module) -> list[Any]:
    plain = {name: repr(value) for name, value in vars(module).items() if _is_plain(value) and not name.startswith("_")}
    return [type(module).__qualname__, plain]


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)


def source_digests(definitions: set[Any]) -> list[str]:
    """Of the files that define those classes or functions which are neither torch's nor ours."""
    digests = set()
    for defined in definitions:
        if str(defined.__module__).partition(".")[0] not in ("torch", "rvbench"):
            with suppress(OSError, TypeError):  # typed at a prompt
                digests.add(hashlib.sha256(Path(inspect.getfile(defined)).read_bytes()).hexdigest())
    return sorted(digests)
