"""A folder for each class, directly or under train/ and test/ or val/."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rvbench.core.errors import UserError
from rvbench.core.progress import say
from rvbench.data.classes import class_names_of, is_class_number, number_classes
from rvbench.data.image_files import SUFFIXES, Resize, file_images
from rvbench.data.images import Dataset, Images, own_dataset

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")  # the first that has labels is the test set


def open_folders(root: Path, name: str, resize: Resize | None) -> Dataset:
    train, test = _split_folder(root, TRAIN_NAMES), _split_folder(root, TEST_NAMES)
    # With nothing beside it, train/ is the whole dataset; among other folders of images it is a class.
    if train and not test:
        others = [
            folder for folder in _class_folders(root) if folder != train and folder.name.lower() not in TEST_NAMES
        ]
        if not others:
            raise UserError(
                f"{root} has class folders under {train.name}/ but none under test/ or val/. Add them, or give "
                f"{train} itself."
            )
        train = None
    test = test or root
    numbers = _class_numbers(test, train)

    def load(folder: Path) -> Images:
        rows = {path: numbers[part.name] for part in _class_folders(folder) for path in _pictures(part)}
        return file_images(list(rows), list(rows.values()), resize)

    return own_dataset(name, partial(load, test), partial(load, train) if train else None, class_names_of(numbers))


def _split_folder(root: Path, names: tuple[str, ...]) -> Path | None:
    folders = {folder.name.lower(): folder for folder in _subfolders(root)}
    return next((folders[name] for name in names if name in folders and _class_folders(folders[name])), None)


def _class_numbers(test: Path, train: Path | None) -> dict[str, int]:
    """The training set decides, so that a class with no test image does not shift the others."""
    tested = [folder.name for folder in _class_folders(test)]
    names = [folder.name for folder in _class_folders(train)] if train else tested
    if {name.lower() for name in tested} <= {*TRAIN_NAMES, *TEST_NAMES}:
        raise UserError(
            f"{test} has no images in class folders. Lay them out like cat/1.png or test/cat/1.png, or give a CSV "
            "of paths and labels."
        )
    if all(map(is_class_number, [*names, *tested])):
        numbers = number_classes([*names, *tested])
        if any(number != place for place, number in enumerate(numbers.values())):
            say(
                f"The folders of {test} are named by numbers, and those are taken as the labels. torchvision's "
                "ImageFolder would number them otherwise; for a model trained with it, give a CSV of its labels."
            )
        return numbers
    if unknown := sorted(set(tested) - set(names)):
        raise UserError(f"{test / unknown[0]} is a class that {train} does not have. Rename or remove it.")
    if len(names) == 1:
        raise UserError(
            f"{test} has the single class folder {names[0]}, whose label is unknown. Name it by its class number, or "
            "give the folder that holds all the class folders."
        )
    for folder in _subfolders(train or test):
        if folder.name not in names and folder.name < names[-1]:
            raise UserError(
                f"{folder} has no images, and the labels of later classes depend on whether it counts. Remove it, or "
                "name the folders by their class numbers."
            )
    return number_classes(names)


def _class_folders(folder: Path) -> list[Path]:
    return [part for part in _subfolders(folder) if any(_pictures(part))]


def _subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if entry.is_dir()]


def _pictures(folder: Path) -> Iterator[Path]:
    """In ImageFolder's order: a folder's own files, then those of its subfolders."""
    entries = _entries(folder)
    yield from (Path(entry) for entry in entries if SUFFIXES.search(entry.name) and not entry.is_dir())
    for entry in entries:
        if entry.is_dir() and not (entry.is_symlink() and folder.resolve().is_relative_to(Path(entry).resolve())):
            yield from _pictures(Path(entry))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    stray = ("__MACOSX", "__pycache__", "@eaDir", "rvbench-results")
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name not in stray]
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    return sorted(kept, key=lambda entry: entry.name)
