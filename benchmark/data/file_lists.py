"""A text file that picks test images from class folders, with a path like cat/1.png on each line."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path

from rvbench.core.errors import UserError
from rvbench.data.image_files import SUFFIXES


def listed_path(folder: Path, text: str) -> Path:
    """Windows writes its own separator, and macOS may spell an accent in two characters where the disk has one."""
    text = text.replace("\\", "/")
    spellings = [] if text.isascii() else [text, *(unicodedata.normalize(form, text) for form in ("NFC", "NFD"))]
    return next((path for each in spellings if (path := folder / each).exists()), folder / text)


@dataclass(frozen=True)
class FileList:
    file: Path
    lines: dict[int, str]  # by their numbers

    @property
    def first(self) -> str:
        return next(iter(self.lines.values()))

    def labelled(self, folder: Path, numbers: dict[str, int]) -> dict[Path, int]:
        """The label of each image, in the list's order. `numbers` has those of the class folders in `folder`."""
        rows: dict[Path, int] = {}
        for number, line in self.lines.items():
            place, path = f"{self.file}, line {number}", listed_path(folder, line)
            parts = path.parts[len(folder.parts) :] if path.is_relative_to(folder) else ()
            if len(parts) < 2 or parts[0] not in numbers or ".." in parts:
                raise UserError(f"{place}: {line} is in no class folder of {folder}. Write paths like cat/1.png.")
            if not path.is_file():
                raise UserError(f"{place}: there is no file {path}. Add it, or remove the line.")
            if path in rows:
                raise UserError(f"{place} lists {line} a second time. Remove it.")
            rows[path] = numbers[parts[0]]
        return rows


def as_file_list(file: Path, text: str) -> FileList | None:
    """None unless every line names an image, which the header of a CSV never does."""
    lines = {number: line.strip() for number, line in enumerate(text.splitlines(), 1) if line.strip()}
    if not lines or not all(map(SUFFIXES.search, lines.values())):
        return None
    return FileList(file, lines)
