"""The user's files that a file's import statements name, whether or not those have run yet."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path


def reachable_files(files: Iterable[Path], roots: Sequence[Path]) -> set[Path]:
    """`files` and what they import, directly or not. Absolute imports are looked for in `roots` alone."""
    found, waiting = set(), list(files)
    while waiting:
        if (file := waiting.pop()) not in found and file.is_file():
            found.add(file)
            waiting += _candidates(file, roots)
    return found


def _candidates(file: Path, roots: Sequence[Path]) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # compiled, or broken in a way that importing it will report
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (path for alias in node.names for path in _files_along(alias.name, roots))
        elif isinstance(node, ast.ImportFrom):
            starts = file.parents[node.level - 1 : node.level] if node.level else roots
            # A name after `import` may be a submodule.
            yield from (
                path for alias in node.names for path in _files_along(f"{node.module or ''}.{alias.name}", starts)
            )


def _files_along(name: str, starts: Sequence[Path]) -> Iterator[Path]:
    parts = name.strip(".").split(".")
    for place in starts if parts[0] != "rvbench" else ():
        for part in parts:
            place /= part
            yield from (place.with_suffix(".py"), place / "__init__.py")
