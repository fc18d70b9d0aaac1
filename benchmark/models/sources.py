"""Importing a user's file or module as Python would run it: with its siblings and the working folder in reach."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from rvbench.core.code_digest import is_library
from rvbench.core.devices import is_out_of_memory
from rvbench.core.errors import UserError
from rvbench.core.keys import digest
from rvbench.core.seeds import seeded
from rvbench.models.tracebacks import describe_error

FILE_PREFIX = "rvbench_user_"  # of the name under which a user's file is imported


@dataclass
class Source:
    module: ModuleType
    folder: Path
    random_state: Tensor  # torch's after the import, which may have seeded it for the builder


# Each is imported once, because a file may register attacks or do slow work as it is imported.
_sources: dict[str, Source] = {}
_set_aside: dict[Path, dict[str, ModuleType]] = {}  # each folder's modules whose names others have


@contextmanager
def users_code(doing: str) -> Iterator[None]:
    """Whatever the block raises becomes one message."""
    try:
        yield
    except SystemExit:
        raise UserError(
            f"{doing} ended the program, as a script does that parses its arguments. Put that code under "
            '`if __name__ == "__main__":`.'
        ) from None
    except Exception as error:
        if isinstance(error, UserError):
            raise
        cure = " Free some memory." if is_out_of_memory(error) else ""
        raise UserError(f"{doing} failed: {describe_error(error)}.{cure}") from error


def import_file(file: Path) -> Source:
    path = file.resolve()
    try:
        code = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Check the path.") from None
    name = f"{FILE_PREFIX}{digest(str(path), code.hex())[:12]}"
    if name not in _sources:
        # As a package, so that `from .layers import Block` works too.
        spec = importlib.util.spec_from_file_location(name, path, submodule_search_locations=[str(path.parent)])
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        with importing_from(path.parent), users_code(f"Importing {file}"), seeded("build"):
            exec(compile(code, str(path), "exec", dont_inherit=True), vars(module))  # cached bytecode can be stale
            _sources[name] = Source(module, path.parent, torch.get_rng_state())
    return _sources[name]


def import_named(name: str) -> Source:
    with importing_from(Path.cwd()), users_code(f"Importing {name}"), seeded("build"):
        module = importlib.import_module(name)
        if name not in _sources or _sources[name].module is not module:
            _sources[name] = Source(module, Path.cwd(), torch.get_rng_state())
    return _sources[name]


@contextmanager
def importing_from(folder: Path | None) -> Iterator[None]:
    """For the block, imports look in `folder` and the working folder first.

    Two projects often both have a models.py, and the second must not be handed the first's. The caller's modules of
    such names are put back afterwards, and so is `sys.path`.
    """
    if folder is None:
        yield
        return
    homes = {top: home for home in (Path.cwd(), folder) for top in _loaded_names_in(home)}
    taken = {top for top, home in homes.items() if not _comes_from(top, home)}
    theirs, first = _take_modules(taken), list(dict.fromkeys([str(folder), str(Path.cwd())]))
    ours = _set_aside.setdefault(folder, {})
    sys.modules.update({name: module for name, module in ours.items() if name not in sys.modules})
    sys.path[:0] = first
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for entry in first:
            if entry in sys.path:
                sys.path.remove(entry)
        ours.update(_take_modules(taken))
        sys.modules.update(theirs)


def _take_modules(packages: set[str]) -> dict[str, ModuleType]:
    names = list(sys.modules) if packages else []  # there are thousands, and seldom any to take
    return {name: sys.modules.pop(name) for name in names if name.partition(".")[0] in packages}


def _loaded_names_in(folder: Path) -> set[str]:
    """Its modules and packages whose names are those of a user's modules that are imported already."""
    names = {entry.name.removesuffix(".py") for entry in folder.glob("*")} & sys.modules.keys() - {"__main__"}
    return {
        name
        for name in names
        if not is_library(name) and ((folder / f"{name}.py").is_file() or any(folder.glob(f"{name}/*.py")))
    }


def _comes_from(name: str, folder: Path) -> bool:
    attributes = getattr(sys.modules.get(name), "__dict__", {})
    places = [attributes.get("__file__"), *attributes.get("__path__", ())]
    return str(folder / f"{name}.py") in places or str(folder / name) in places
