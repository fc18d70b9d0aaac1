"""A text file that picks test images from class folders, with a path like cat/1.png on each line."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rvbench.core.errors import UserError
from rvbench.data.image_files import SUFFIXES


@dataclass(frozen=True)
class FileList:
    file: Path
    lines: dict[int, PurePosixPath]  # by their numbers

    @property
    def first(self) -> PurePosixPath:
        return next(iter(self.lines.values()))

    def labelled(self, folder: Path, numbers: dict[str, int]) -> dict[Path, int]:
        """The label of each image, in the list's order. `numbers` has those of the class folders in `folder`."""
        rows: dict[Path, int] = {}
        for number, line in self.lines.items():
            place, path = f"{self.file}, line {number}", folder / line
            if line.parts[0] not in numbers or ".." in line.parts:
                raise UserError(f"{place}: {line} is in no class folder of {folder}. Write paths like cat/1.png.")
            if not path.is_file():
                raise UserError(f"{place}: there is no file {path}. Add it, or remove the line.")
            if path in rows:
                raise UserError(f"{place} lists {line} a second time. Remove it.")
            rows[path] = numbers[line.parts[0]]
        return rows


def as_file_list(file: Path, text: str) -> FileList | None:
    """None unless every line names an image, which the header of a CSV never does."""
    lines = {number: line.strip() for number, line in enumerate(text.splitlines(), 1) if line.strip()}
    if not lines or not all(map(SUFFIXES.search, lines.values())):
        return None
    return FileList(file, {number: PurePosixPath(line.replace("\\", "/")) for number, line in lines.items()})
