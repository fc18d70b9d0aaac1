"""Python objects as bytes that need nothing on the receiving machine but its installed packages."""

import io
import pickle
import sys
import sysconfig
import uuid
from dataclasses import dataclass, replace
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch

from rvbench.core.errors import UserError
from rvbench.core.method import Method
from rvbench.core.target import Ledger, Target
from rvbench.data.images import Images, TensorImages


@dataclass(frozen=True)
class Payload:
    key: str
    contents: bytes
    sources: dict[str, tuple[bytes, bool]]  # of the user's modules, with whether each is a package

    def open(self) -> Any:
        _SENT_MODULES.sources.update(self.sources)
        if _SENT_MODULES not in sys.meta_path:
            sys.meta_path.insert(0, _SENT_MODULES)
        return torch.load(io.BytesIO(self.contents), map_location=_on_own_gpu, weights_only=False)


def pack(value: Any) -> Payload:
    """The user's classes and functions travel by value; those of installed packages, by name."""
    modules = {name: module for name, module in list(sys.modules.items()) if _is_users(name, module)}
    registered, buffer = cloudpickle.list_registry_pickle_by_value(), io.BytesIO()
    try:
        for module in modules.values():
            cloudpickle.register_pickle_by_value(module)
        # torch.save keeps shared storage shared, and lets the receiver choose the GPU.
        pickling: Any = SimpleNamespace(__name__=__name__, Pickler=_Pickler)
        torch.save(value, buffer, pickling, pickle.HIGHEST_PROTOCOL)
    except UserError:
        raise
    except Exception as error:  # a user's object can raise anything
        raise UserError(
            f"This cannot be sent to a worker ({type(error).__name__}: {error}). Keep open files, locks and "
            "compiled code out of the model and the attack, or leave out --workers and --ray-address."
        ) from error
    finally:
        for name in cloudpickle.list_registry_pickle_by_value() - registered:
            cloudpickle.unregister_pickle_by_value(sys.modules[name])
    files = {name: Path(file) for name, module in modules.items() if (file := vars(module).get("__file__"))}
    sources = {name: (file.read_bytes(), file.stem == "__init__") for name, file in files.items() if file.is_file()}
    sources |= dict.fromkeys(modules.keys() - files.keys(), (b"", True))
    return Payload(uuid.uuid4().hex, buffer.getvalue(), sources)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Images):  # may be a view of files, or of a far larger tensor
            return TensorImages, (value.read(torch.arange(len(value))), value.labels.clone())
        if isinstance(value, Target):
            return replace(value, memo={}, ledger=Ledger()).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if isinstance(value, torch.device) and value.type == "cuda":  # a worker sees one GPU
            return torch.device, ("cuda", 0)
        if isinstance(value, type) and issubclass(value, Method):  # a plug-in may be installed on the driver alone
            package = value.__module__.partition(".")[0]
            if package in sys.modules and not _is_ours(package):
                cloudpickle.register_pickle_by_value(sys.modules[package])
        return super().reducer_override(value)


def _on_own_gpu(storage: Any, location: str) -> Any:
    return storage.cuda(0) if location.startswith("cuda") else None


def _is_ours(name: str) -> bool:
    return name.partition(".")[0] in ("rvbench", "torch", "torchvision", "numpy", "__main__", "__mp_main__")


_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def _is_users(name: str, module: object) -> bool:
    """A module of Python source that no installer put in place."""
    if type(module) is not ModuleType or _is_ours(name) or module.__name__ != name:
        return False
    spec = vars(module).get("__spec__")
    if place := vars(module).get("__file__"):
        if not place.endswith(".py"):
            return False
    elif not (place := next(iter(getattr(spec, "submodule_search_locations", None) or ()), "")):
        return False
    return not place.startswith(_STANDARD_LIBRARY) and "site-packages" not in place and "dist-packages" not in place


class _SentModules:
    """Answers an import that a user's function makes only when it is called."""

    def __init__(self) -> None:
        self.sources: dict[str, tuple[bytes, bool]] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=self.sources[name][1]) if name in self.sources else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self.sources[module.__name__][0], module.__name__, "exec"), vars(module))


_SENT_MODULES = _SentModules()
