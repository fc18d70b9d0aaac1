"""Importing a user's file or module as Python would run it: with its siblings and the working folder in reach."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from rvbench.core.devices import is_out_of_memory
from rvbench.core.errors import UserError
from rvbench.core.keys import digest
from rvbench.core.seeds import seeded
from rvbench.models.imports import reachable_files
from rvbench.models.tracebacks import describe_error


@dataclass
class Source:
    module: ModuleType
    folder: Path
    random_state: Tensor  # torch's after the import, which may have seeded it for the builder
    file_digests: dict[Path, str] = field(default_factory=dict)

    def code_digest(self) -> str:
        """Of its file and the user's files that it has imported or may yet import, as each was when first seen."""
        tops = {top for top in _importable_from(self.folder) if _comes_from(top, self.folder)}
        tops.add(self.module.__name__)
        modules = [self.module, *(one for name, one in list(sys.modules.items()) if name.partition(".")[0] in tops)]
        imported = [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
        for file in reachable_files(imported, [self.folder, Path.cwd()]) - self.file_digests.keys():
            self.file_digests[file] = hashlib.sha256(file.read_bytes()).hexdigest()
        return digest(sorted(self.file_digests.values()))


# Each is imported once, because a file may register attacks or do slow work as it is imported.
_sources: dict[str, Source] = {}
_folders: set[Path] = set()  # put on sys.path so far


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
    name = f"rvbench_user_{digest(str(path), code.hex())[:12]}"
    _look_first_in(path.parent)
    if name not in _sources:
        # As a package, so that `from .layers import Block` works too.
        spec = importlib.util.spec_from_file_location(name, path, submodule_search_locations=[str(path.parent)])
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        with users_code(f"Importing {file}"), seeded("build"):
            exec(compile(code, str(path), "exec", dont_inherit=True), vars(module))  # cached bytecode can be stale
            _sources[name] = Source(module, path.parent, torch.get_rng_state())
    return _sources[name]


def import_named(name: str) -> Source:
    _look_first_in(Path.cwd())
    with users_code(f"Importing {name}"), seeded("build"):
        module = importlib.import_module(name)
        if name not in _sources or _sources[name].module is not module:
            _sources[name] = Source(module, Path.cwd(), torch.get_rng_state())
    return _sources[name]


def _look_first_in(folder: Path) -> None:
    """Two projects often both have a models.py: the second must not be handed the first's."""
    for other in _folders - {folder}:
        shadowed = {top for top in _importable_from(other) & _importable_from(folder) if _comes_from(top, other)}
        for name in [name for name in sys.modules if name.partition(".")[0] in shadowed]:
            del sys.modules[name]
    _folders.update({folder, Path.cwd()})
    first = list(dict.fromkeys([str(folder), str(Path.cwd())]))
    sys.path[:] = [*first, *(entry for entry in sys.path if entry not in first)]
    importlib.invalidate_caches()


def _importable_from(folder: Path) -> set[str]:
    return {file.stem for file in folder.glob("*.py")} | {
        part.name for part in folder.glob("*/") if any(part.glob("*.py"))
    }


def _comes_from(name: str, folder: Path) -> bool:
    attributes = getattr(sys.modules.get(name), "__dict__", {})
    places = [attributes.get("__file__"), *attributes.get("__path__", ())]
    return name != "rvbench" and (str(folder / f"{name}.py") in places or str(folder / name) in places)
