"""Python objects as bytes, with the user's own classes and functions in them."""

import io
import pickle
import sys
import uuid
from dataclasses import dataclass, replace
from types import ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch

from rvbench.core.code_digest import is_library
from rvbench.core.errors import UserError
from rvbench.core.method import Method
from rvbench.core.target import Ledger, Target
from rvbench.data.images import Images, TensorImages


@dataclass(frozen=True)
class Payload:
    key: str
    contents: bytes

    def open(self) -> Any:
        return torch.load(io.BytesIO(self.contents), map_location=_on_own_gpu, weights_only=False)


def pack(value: Any) -> Payload:
    """The user's classes and functions travel by value; those of installed packages, by name."""
    registered, buffer = cloudpickle.list_registry_pickle_by_value(), io.BytesIO()
    try:
        for module in users_modules().values():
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
    return Payload(uuid.uuid4().hex, buffer.getvalue())


def users_modules() -> dict[str, ModuleType]:
    return {name: module for name, module in list(sys.modules.items()) if _is_users(name, module)}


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


def _is_users(name: str, module: object) -> bool:
    """A module or a folder of Python source that no installer put in place."""
    if type(module) is not ModuleType or _is_ours(name) or module.__name__ != name or is_library(name):
        return False
    file = vars(module).get("__file__")
    return file.endswith(".py") if file else any(getattr(module.__spec__, "submodule_search_locations", None) or ())
