"""A CSV of image paths and labels, as programs and spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rvbench.core.errors import UserError
from rvbench.data.classes import class_names_of, is_class_number, number_classes
from rvbench.data.folders import TEST_NAMES, TRAIN_NAMES
from rvbench.data.image_files import SUFFIXES, Resize, file_images
from rvbench.data.images import Dataset, Images, own_dataset

# Headings without case, spaces or punctuation. Where a file has several of a kind, the first here is taken.
HEADINGS = {
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img", "imagename", "paths"),
    "label": ("label", "labels", "target", "y", "classid", "classindex", "class", "classname", "category"),
    "split": ("split", "subset", "set"),
}
NO_LABEL = ("", "na", "n/a", "#n/a", "nan", "null", "-", "?")


class Row(NamedTuple):
    place: str  # for messages
    path: Path
    label: str
    split: str


def open_csv(file: Path, name: str, resize: Resize | None) -> Dataset:
    rows = list(_rows(file))
    _require_consistent_labels(rows)
    numbers = number_classes(row.label for row in rows)
    splits = {row.split for row in rows}
    test = next((split for split in TEST_NAMES if split in splits), None)
    if test is None:
        raise UserError(f"{file} lists no {'test ' if rows else ''}images. Add rows for them.")

    def load(wanted: tuple[str, ...]) -> Images:
        chosen = [row for row in rows if row.split in wanted]
        for row in chosen:
            if not row.path.is_file():
                raise UserError(f"{row.place}: there is no file {row.path}. Paths start from the CSV's own folder.")
        return file_images([row.path for row in chosen], [numbers[row.label] for row in chosen], resize)

    load_train = partial(load, TRAIN_NAMES) if splits & set(TRAIN_NAMES) else None
    return own_dataset(name, partial(load, (test,)), load_train, class_names_of(numbers))


def _rows(file: Path) -> Iterator[Row]:
    columns, width, lines = _table(file)
    for number, cells in lines:
        place = f"{file}, line {number}"
        if any(cells[width:]):
            raise UserError(f"{place} has more cells than the first row. Put a path with a separator in it in quotes.")
        cell = {kind: cells[index] if index < len(cells) else "" for kind, index in columns.items()}
        label, split = cell["label"], cell.get("split", "test").lower()
        if not cell["path"] or label.lower() in NO_LABEL:
            raise UserError(f"{place} has no {'label' if cell['path'] else 'path'}. Fill it in, or remove the row.")
        if split not in (*TRAIN_NAMES, *TEST_NAMES):
            raise UserError(f"{place} has the split {split!r}. Write train, val or test.")
        yield Row(place, file.parent / cell["path"].replace("\\", "/"), _plain_label(label, place), split)


def _plain_label(label: str, place: str) -> str:
    """A number without the decimals that spreadsheets add, or a name as it is."""
    if not re.fullmatch(r"[-+]?\d+([.,]\d*)?(e[-+]?\d{1,2})?", label, re.IGNORECASE):
        return label
    number = Decimal(label.replace(",", "."))
    may_be_thousands = re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", label)
    if number < 0 or number != int(number) or may_be_thousands:
        raise UserError(f"{place} has the label {label}. Write a plain whole number, counted from 0, or a class name.")
    return str(int(number))


def _table(file: Path) -> tuple[dict[str, int], int, list[tuple[int, list[str]]]]:
    """The place of each column, the width, and the numbered lines below the header. The header shows the separator."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        for separator in ",;\t|":
            reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()]
            for index, (_, cells) in enumerate(lines[:20]):  # a title may come first
                if {"path", "label"} <= (columns := _columns(cells)).keys():
                    return columns, len(cells), lines[index + 1 :]
            if lines and len(first := lines[0][1]) == 2 and SUFFIXES.search(first[0]):
                return {"path": 0, "label": 1}, 2, lines
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'.") from None
    except (OSError, csv.Error) as error:
        raise UserError(f"Cannot read {file} as a CSV: {error}.") from None
    raise UserError(f"{file} has no header with the columns path and label. Make its first line: path,label")


def _columns(cells: list[str]) -> dict[str, int]:
    headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    found = {kind: [headings.index(name) for name in names if name in headings] for kind, names in HEADINGS.items()}
    return {kind: places[0] for kind, places in found.items() if places}


def _require_consistent_labels(rows: list[Row]) -> None:
    """One stray label among names would shift the numbers of all that sort after it."""
    spellings: dict[str, Row] = {}
    files: dict[Path, Row] = {}
    for row in rows:
        if is_class_number(row.label) != is_class_number(rows[0].label):
            other, cure = rows[0], "Use numbers throughout, or names throughout."
        elif (other := spellings.setdefault(_looks_of(row.label), row)).label != row.label:
            cure = "Spell each class in one way."
        elif (other := files.setdefault(row.path, row)).label != row.label:
            cure = "Both name the same file; remove one."
        else:
            continue
        raise UserError(f"{row.place} has the label {row.label!r}, but {other.place} has {other.label!r}. {cure}")


def _looks_of(name: str) -> str:
    """The same for names that a reader would take for one."""
    letters = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
    return "".join(letter for letter in letters if letter.isprintable() and letter not in " _")
