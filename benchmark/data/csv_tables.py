"""The cells of a CSV as programs and spreadsheets save it, and its columns of paths, labels and splits."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rvbench.core.errors import UserError
from rvbench.data.image_files import SUFFIXES

# Headings without case, spaces or punctuation. Where a file has several for paths or splits, the first here is taken.
HEADINGS = {
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img", "imagename", "paths"),
    "split": ("split", "subset", "set"),
}
LABEL_HEADING = re.compile(r"(true|gt)?(labels?|class|category|target|y)(id|idx|index|name|number|num|true|(?<!y)\d)?")


class Table(NamedTuple):
    headings: list[str]
    columns: dict[str, int]  # the places of the paths and of the splits
    label_columns: list[int]
    lines: list[tuple[int, list[str]]]  # those below the header, with their numbers


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'.") from None
    except OSError as error:
        raise UserError(f"Cannot read {file} as a CSV: {error}.") from None


def read_table(file: Path) -> Table:
    """The header shows the separator."""
    text = read_text(file)
    for separator in ",;\t|":
        for index, (_, cells) in enumerate(islice(_lines(file, text, separator), 20)):  # a title may come first
            headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
            found = {kind: [name for name in names if name in headings] for kind, names in HEADINGS.items()}
            columns = {kind: headings.index(names[0]) for kind, names in found.items() if names}
            labels = [place for place, heading in enumerate(headings) if LABEL_HEADING.fullmatch(heading)]
            if len(labels) > 1 and "x" in headings:  # x and y are a position
                labels = [place for place in labels if headings[place] != "y"]
            if "path" in columns and labels:
                lines = _whole_lines(file, text, separator, len(cells))[index + 1 :]
                return Table([cell.strip() for cell in cells], columns, labels, lines)
        _, first = next(_lines(file, text, separator), (0, []))
        if len(first) == 2 and SUFFIXES.search(first[0].strip()):
            return Table(["1", "2"], {"path": 0}, [1], _whole_lines(file, text, separator, 2))
    raise UserError(
        f"{file} has no header with the columns path and label, and not every line is the path of an image. For a "
        "CSV, make its first line: path,label"
    )


def _lines(file: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the number of its first line."""
    reader, number = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"Cannot read {file}, line {number}: {error}. Look there for a quote left open.") from None


def _whole_lines(file: Path, text: str, separator: str, width: int) -> list[tuple[int, list[str]]]:
    """A note may run over several lines. But a quote that is left open takes the next rows into its cell."""
    lines = list(_lines(file, text, separator))
    # A row is known by its image file or, where the files have no suffixes, by its width.
    has_suffixes = any(SUFFIXES.search(cell.strip()) for _, cells in lines for cell in cells)
    for number, cells in lines:
        for parts in (line.split(separator) for cell in cells if "\n" in cell for line in cell.split("\n")):
            if any(SUFFIXES.search(part.strip(' "')) for part in parts) or (len(parts) >= width and not has_suffixes):
                raise UserError(
                    f"{file}, line {number} has a quote that runs on over other lines, so rows would be lost. Remove "
                    "it, or put that cell on one line."
                )
    return [(number, [cell.strip() for cell in cells]) for number, cells in lines]
