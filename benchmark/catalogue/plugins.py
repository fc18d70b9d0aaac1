"""A user's method, given as FILE.py:CLASS, as a class or as an object, under a name in its registry."""

import inspect
from collections.abc import Sequence
from typing import Any

from rvbench.attacks import Attack
from rvbench.core.errors import UserError, unknown_name
from rvbench.core.method import Method
from rvbench.core.registry import Registry
from rvbench.defenses import Defense
from rvbench.defenses.detectors import Detector
from rvbench.models.loading import source_of
from rvbench.models.sources import FILE_PREFIX

_BASES: dict[str, type[Method]] = {"attack": Attack, "defense": Defense, "detector": Detector}


def registered_names(registry: Registry, given: Sequence[Any]) -> list[str]:
    """One name for each method. A class that is not registered yet is registered under its own name."""
    classes = [_class_of(registry, each) for each in given]
    names = [
        each if isinstance(each, str) and not _is_in_a_file(registry, each) else _register(registry, kind)
        for each, kind in zip(given, classes, strict=True)
    ]
    for name, kind in zip(names, classes, strict=True):
        if registry[name] is not kind:
            raise UserError(f"Two different {registry.kind}s are both called {name}. Rename one of the classes.")
    return names


def typed_name(registry: Registry, name: str) -> str:
    """How another command can be given this method."""
    kind = registry[name]
    return f"{inspect.getfile(kind)}:{kind.__name__}" if kind.__module__.startswith(FILE_PREFIX) else name


def _is_in_a_file(registry: Registry, text: str) -> bool:
    return (":" in text or text.endswith(".py")) and not registry.knows(text)


def _class_of(registry: Registry, given: Any) -> type[Method]:
    base = _BASES[registry.kind]
    if isinstance(given, str):
        return _class_in_file(given, base) if _is_in_a_file(registry, given) else registry[given]
    kind = given if isinstance(given, type) else type(given)
    if not issubclass(kind, base):
        cure = " A trained model goes after --model." if base is Defense else ""
        raise UserError(f"Expected a name or a subclass of rvbench.{base.__name__}, but got a {kind.__name__}.{cure}")
    return kind


def _class_in_file(spec: str, base: type[Method]) -> type[Method]:
    place, _, name = (f"{spec}:" if spec.endswith(".py") else spec).rpartition(":")
    module = source_of(place).module
    found = {key: kind for key, kind in vars(module).items() if isinstance(kind, type) and issubclass(kind, base)}
    if name not in found:
        raise unknown_name(f"subclass of rvbench.{base.__name__} in {place}:", name, found.keys() - {base.__name__})
    return found[name]


def _register(registry: Registry, kind: type[Method]) -> str:
    if (name := registry.name_of(kind)) is None:
        registry.register(name := kind.__name__)(kind)
    return name
