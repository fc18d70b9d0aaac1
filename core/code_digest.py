"""Digests of a user's attack, defense or detector, taken from its code objects and all that they refer to.

The code that runs is read, not its file, so a notebook works like a module, and comments and line numbers do not count.
"""

import dis
import importlib.util
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property, partial, partialmethod
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rvbench.core.fingerprint import tensor_digest
from rvbench.core.keys import digest
from rvbench.core.method import Method

# Where a job runs is no part of what it computes.
_DEVICE = re.compile(r"cpu|mps|cuda(:\d+)?")
_PLACEMENT = re.compile(r"(LOCAL_)?RANK|CUDA_VISIBLE_DEVICES|SLURM_\w+")

# Python and dataclasses add these to a class.
_BOOKKEEPING = re.compile(
    r"__(doc|module|dict|weakref|firstlineno|static_attributes|slotnames|annotat\w+|dataclass\w+|match_args|"
    r"orig_bases|parameters|repr|eq|hash|replace)__|_abc_impl"
)
_DESCRIPTIVE = ("citation", "profiles")  # of a method; they act through its settings, or not at all


def code_digests(method: Method) -> list[str]:
    """One digest for a user's method, and none for a built-in one, which has its `version` for this."""
    own = own_packages(parent.__module__ for parent in type(method).__mro__)
    return [Walk(own).digest_of(method)] if own else []


def own_packages(module_names: Iterable[str]) -> set[str]:
    packages = set(map(_package, module_names))
    return {package for package in packages if package not in ("rvbench", "torch") and not _is_standard(package)}


def is_library(module_name: str) -> bool:
    """Whether the module belongs to Python, to rvbench or to an installed package."""
    package = _package(module_name)
    if package == "__main__":
        return False
    return package == "rvbench" or _is_standard(package) or _is_installed(_file_of(package))


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that it names, in its inner functions too."""
    return list(dict.fromkeys(name for part in with_inner(code) for name in part.co_names))


def closure_of(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not set yet
            values.append(cell.cell_contents)
    return values


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _file_of(package: str) -> str:
    attributes = getattr(sys.modules.get(package), "__dict__", {})
    return str(attributes.get("__file__") or next(iter(attributes.get("__path__", ())), ""))


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def _is_standard(package: str) -> bool:
    """A user's own `code.py` or `random.py` is not."""
    file = _file_of(package)
    return package in sys.stdlib_module_names and (not file.endswith(".py") or file.startswith(_STANDARD_LIBRARY))


_STANDARD_LIBRARY = str(Path(os.__file__).parent)


def with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)


class Walk:
    """Describes each object once, and numbers it, so that cycles end."""

    reads_private_attributes = False  # of a library's objects

    def __init__(self, own_packages: set[str]) -> None:
        self.own_packages = own_packages  # a plug-in is the user's code even where it is installed
        self.numbers: dict[int, int] = {}
        self.objects: list[Any] = []

    def digest_of(self, value: Any) -> str:
        self.refer(value)
        return digest([self.describe(each) for each in self.objects])  # the list grows on the way

    def is_own(self, module_name: object) -> bool:
        return _package(module_name) in self.own_packages or not is_library(str(module_name))

    def refer(self, value: Any) -> Any:
        if isinstance(value, torch.device) or (type(value) is str and _DEVICE.fullmatch(value)):
            return "a device"
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return repr(value)
        if type(value) is tuple:
            return list(map(self.refer, value))
        if type(value) in (set, frozenset):
            return sorted(str(self.refer(item)) for item in sorted(value, key=repr))
        if id(value) not in self.numbers:
            self.numbers[id(value)] = len(self.objects)
            self.objects.append(value)
        return self.numbers[id(value)]

    def describe(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self.function(value)
        if isinstance(value, type):
            return self.kind(value)
        if isinstance(value, CodeType):
            return self.code(value)
        if isinstance(value, ModuleType):  # what is used of a user's module is listed by the function that uses it
            return "a module" if self.is_own(value.__name__) else self.library(value.__name__, "")
        return [self.refer(type(value)), self.contents(value), self.attributes(value)]

    def library(self, module_name: object, name: str) -> list[str]:
        """torch's version is left to the store, since trained weights outlive it."""
        package = _package(module_name)
        attributes = {} if package in ("rvbench", "torch") else getattr(sys.modules.get(package), "__dict__", {})
        return [package, name, str(attributes.get("__version__", ""))]

    def code(self, code: CodeType, docstring: str | None = None) -> Any:
        constants = code.co_consts
        if docstring and constants and constants[0] == docstring:
            constants = constants[1:]
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return self.refer((code.co_code, code.co_exceptiontable, code.co_names, arguments, constants))

    def function(self, function: FunctionType) -> Any:
        code, home = function.__code__, function.__globals__.get("__name__")
        bound = (*closure_of(function), function.__defaults__, *(function.__kwdefaults__ or {}).items())
        if not self.is_own(home):
            made_for_the_user = "<locals>" in code.co_qualname  # such as a decorator's wrapper
            return [self.library(home, code.co_qualname), self.refer(bound) if made_for_the_user else None]
        names = names_in(code)
        named = [(name, function.__globals__[name]) for name in self.globals_in(code) if name in function.__globals__]
        named += self.imported_by(function)
        modules = [value for value in (*bound, *(value for _, value in named)) if isinstance(value, ModuleType)]
        texts = [constant for part in with_inner(code) for constant in part.co_consts if isinstance(constant, str)]
        for module in modules:  # the list grows by the submodules that it names
            if self.is_own(module.__name__):
                wanted = vars(module) if {"getattr", "vars"} & {*names} else names
                used = [(name, vars(module)[name]) for name in wanted if name in vars(module) and name[:2] != "__"]
                modules += [value for _, value in used if isinstance(value, ModuleType) and value not in modules]
                named += used
        if {"environ", "getenv"} & {*names}:
            texts += [value for value in (*bound, *(value for _, value in named)) if isinstance(value, str)]
            named += [(text, os.environ[text]) for text in texts if text in _environment()]
        return [self.code(code, function.__doc__), self.refer((bound, tuple(named), tuple(vars(function).items())))]

    def globals_in(self, code: CodeType) -> list[str]:
        """Attributes are among them, which costs a plug-in little, and the names of its weights depend on it."""
        return names_in(code)

    def imported_by(self, function: FunctionType) -> list[tuple[str, Any]]:
        """The user's modules that it imports only when it runs, imported now so that they count from the start."""
        found: list[tuple[str, Any]] = []
        for code in with_inner(function.__code__):
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
                if step.opname != "IMPORT_NAME":
                    continue
                with suppress(Exception):  # if it matters, the function will fail on it too
                    if level.argval or self.would_be_own(_package(step.argval)):
                        module = __import__(step.argval, function.__globals__, None, members.argval, level.argval)
                        found.append((step.argval, module))
        return found

    def would_be_own(self, package: str) -> bool:
        if package in sys.modules:
            return self.is_own(package)
        spec = None if package in sys.stdlib_module_names else importlib.util.find_spec(package)
        return spec is not None and not _is_installed(f"{spec.origin}{spec.submodule_search_locations}")

    def kind(self, kind: type) -> Any:
        if not self.is_own(kind.__module__):
            return self.library(kind.__module__, kind.__qualname__)
        left_out = (*kind.setting_names(), *_DESCRIPTIVE) if issubclass(kind, Method) else ()
        members = [
            (name, member)
            for name, member in sorted(vars(kind).items())
            if name not in left_out and not _BOOKKEEPING.fullmatch(name) and not _is_generated(kind, member)
        ]
        return self.refer((kind.__bases__, tuple(members)))

    def contents(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return tensor_digest([value])
        if isinstance(value, np.ndarray):
            return self.refer(value.tolist()) if value.dtype.hasobject else digest(value.shape, value.tobytes().hex())
        if isinstance(value, Enum):
            return self.refer((value.name, value.value))
        if value is os.environ:
            return None
        if isinstance(value, Mapping):
            return self.refer(tuple(value.items()))
        if isinstance(value, list | tuple | deque):
            return self.refer(tuple(value))
        if isinstance(value, partial | partialmethod):
            return self.refer((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return self.refer((value.__func__, value.__self__))
        if isinstance(value, property):
            return self.refer(value.fget)
        if isinstance(value, cached_property):
            return self.refer(value.func)
        if isinstance(value, torch.jit.ScriptFunction):
            return value.code
        if isinstance(value, staticmethod | classmethod) or "__wrapped__" in getattr(value, "__dict__", ()):
            return self.refer(value.__wrapped__)
        if self.is_own(type(value).__module__) or self.attributes_count(value):
            return None
        return re.sub(r"0x[0-9a-fA-F]+", "", repr(value))

    def attributes_count(self, value: Any) -> bool:
        """Those of the standard library's objects, such as loggers and files, lead to the whole process."""
        home = _package(type(value).__module__)
        return hasattr(value, "__dict__") and (home in ("argparse", "types") or not _is_standard(home))

    def attributes(self, value: Any) -> Any:
        is_own = self.is_own(type(value).__module__)
        if isinstance(value, Tensor | Enum) or not (is_own or self.attributes_count(value)):
            return None
        slots = (name for parent in type(value).__mro__ for name in vars(parent).get("__slots__", ()))
        found: dict[str, Any] = {name: getattr(value, name, None) for name in slots if name[:2] != "__"}
        found |= getattr(value, "__dict__", {})
        found = {name: each for name, each in found.items() if self.counts(value, name, each)}
        if isinstance(value, nn.Module):  # hooks are numbered by a counter of the whole process
            found = {name: tuple(each.values()) if _holds_hooks(name, each) else each for name, each in found.items()}
        elif not is_own and not self.reads_private_attributes:
            found = {name: each for name, each in found.items() if name[0] != "_"}
        return self.refer(tuple(sorted(found.items())))

    def counts(self, owner: Any, name: str, value: Any) -> bool:
        """A method's settings are in each key already, and some may be meant to stay out."""
        return owner is not self.objects[0] or name not in owner.setting_names()


def _environment() -> set[str]:
    return {name for name in os.environ if not _PLACEMENT.fullmatch(name)}


def _holds_hooks(name: str, value: Any) -> bool:
    return "_hooks" in name and isinstance(value, Mapping)


def _is_generated(kind: type, member: Any) -> bool:
    return is_dataclass(kind) and isinstance(member, FunctionType) and "__create_fn__" in member.__code__.co_qualname
