"""The images that a CSV lists, with their labels."""

import re
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rvbench.core.errors import UserError
from rvbench.data.classes import ONE_LABEL, is_class_number, looks_of, number_classes, numbering_of
from rvbench.data.csv_tables import Table, read_table
from rvbench.data.file_lists import listed_path
from rvbench.data.folders import TEST_NAMES, TRAIN_NAMES
from rvbench.data.image_files import Scaling, file_images
from rvbench.data.images import Dataset, Images, own_dataset

NO_LABEL = ("", "na", "n/a", "#n/a", "nan", "null", "-", "?")


class Row(NamedTuple):
    place: str  # for messages
    path: Path
    label: str
    split: str


def open_csv(file: Path, name: str, resize: Scaling | None) -> Dataset:
    table = read_table(file)
    column, rows, labels, written = _labelled_rows(file, table)
    splits = {row.split for row in rows}
    test = next((names for names in (TEST_NAMES[:2], TEST_NAMES[2:]) if splits & set(names)), None)
    if test is None:
        raise UserError(f"{file} lists no {'test ' if rows else ''}images. Add rows for them.")
    source = f"the columns {table.headings[table.columns['path']]!r} and {table.headings[column]!r} of {file}"
    if "split" in table.columns:
        source += f" where {table.headings[table.columns['split']]!r} is {test[0]}"

    def load(wanted: tuple[str, ...]) -> Images:
        chosen = [(row, label) for row, label in zip(rows, labels, strict=True) if row.split in wanted]
        for row, _ in chosen:
            if not row.path.is_file():
                raise UserError(f"{row.place}: there is no file {row.path}. Paths start from the CSV's own folder.")
        return file_images([row.path for row, _ in chosen], [label for _, label in chosen], resize)

    load_train = partial(load, TRAIN_NAMES) if splits & set(TRAIN_NAMES) else None
    about = numbering_of(written)
    if is_class_number(rows[0].label):  # any names beside the numbers were not sorted to get them
        about |= {"named_classes": 0, "numbering": "", "guessed": False}
    about["doubt"] = _doubt(rows)
    return own_dataset(name, partial(load, test), load_train, source=source, listed=[row.path for row in rows], **about)


def _doubt(rows: list[Row]) -> str:
    """A cell that lists several classes would become a class of its own."""
    firsts = {row.label: row for row in reversed(rows)}
    parts = {label: re.findall(r"[^][(){}'\"\s,;|/+&]+", label) for label in firsts}
    alone = {words[0] for words in parts.values() if len(words) == 1}
    for row in firsts.values():
        if len(words := set(parts[row.label])) > 1 and all(word in alone or word.isdigit() for word in words):
            return (
                f"{row.place} has the label {row.label!r}, which lists several classes. {ONE_LABEL} If it is the name "
                "of one class, list the model's classes in --classes FILE."
            )
    return ""


def _labelled_rows(file: Path, table: Table) -> tuple[int, list[Row], list[int], dict[str, int]]:
    """The column of the labels, the rows, their labels, and the label of each name. Several columns must agree."""
    read = {column: list(_rows(file, table, column)) for column in table.label_columns}
    numbers, labels = {}, {}
    for column, rows in read.items():
        _require_consistent_labels(rows)
        numbers[column] = number_classes(row.label for row in rows)
        labels[column] = [numbers[column][row.label] for row in rows]
    named = [column for column in read if not all(map(is_class_number, numbers[column]))]
    # A target may be the class that an attack aims at, so it never overrules another column.
    numbered = [column for column in read if column not in named and "target" not in table.headings[column].lower()]
    chosen = [*numbered, *read][0]
    for column in read:
        pairs = set(zip(labels[column], labels[chosen], strict=True))
        is_its_name = (
            column in named and chosen in numbered and len(numbers[column]) == len(pairs) == len(numbers[chosen])
        )
        if labels[column] != labels[chosen] and not is_its_name:
            first, second = (table.headings[place] for place in sorted((chosen, column)))
            raise UserError(
                f"{file} has the columns {first!r} and {second!r}, which give different labels. Keep the one with the "
                "model's classes, and remove the other or give it another heading, such as note."
            )
    written = {row.label: label for row, label in zip(read[[*named, chosen][0]], labels[chosen], strict=True)}
    return chosen, read[chosen], labels[chosen], written


def _rows(file: Path, table: Table, label_column: int) -> Iterator[Row]:
    columns, width = table.columns | {"label": label_column}, len(table.headings)
    for number, cells in table.lines:
        place = f"{file}, line {number}" + f", column {table.headings[label_column]!r}" * (len(table.label_columns) > 1)
        if any(cells[width:]):
            raise UserError(f"{place} has more cells than the first row. Put a path with a separator in it in quotes.")
        cell = {kind: cells[index] if index < len(cells) else "" for kind, index in columns.items()}
        label, split = cell["label"], cell.get("split", "test").lower()
        if not cell["path"] or label.lower() in NO_LABEL:
            raise UserError(f"{place} has no {'label' if cell['path'] else 'path'}. Fill it in, or remove the row.")
        if split not in (*TRAIN_NAMES, *TEST_NAMES):
            raise UserError(f"{place} has the split {split!r}. Write train, val or test.")
        yield Row(place, listed_path(file.parent, cell["path"]), _plain_label(label, place), split)


def _plain_label(label: str, place: str) -> str:
    """A number without the decimals that spreadsheets add, or a name as it is."""
    if not re.fullmatch(r"[-+]?\d+([.,]\d*)?(e[-+]?\d{1,2})?", label, re.IGNORECASE):
        return label
    number = Decimal(label.replace(",", "."))
    may_be_thousands = re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", label)
    if number < 0 or number != int(number) or may_be_thousands:
        raise UserError(f"{place} has the label {label}. Write a plain whole number, counted from 0, or a class name.")
    return str(int(number))


def _require_consistent_labels(rows: list[Row]) -> None:
    """One stray label among names would shift the numbers of all that sort after it."""
    spellings: dict[str, Row] = {}
    files: dict[Path, Row] = {}
    for row in rows:
        if is_class_number(row.label) != is_class_number(rows[0].label):
            other, cure = rows[0], "Give each image a single label, with numbers throughout or names throughout."
        elif (other := spellings.setdefault(looks_of(row.label), row)).label != row.label:
            cure = "Spell each class in one way."
        elif (other := files.setdefault(row.path, row)).label != row.label:
            cure = f"Both name the same file. {ONE_LABEL}"
        else:
            continue
        raise UserError(f"{row.place} has the label {row.label!r}, but {other.place} has {other.label!r}. {cure}")
