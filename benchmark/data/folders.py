"""A folder for each class, directly or under train/ and test/ or val/."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rvbench.core.errors import UserError
from rvbench.data.classes import ONE_LABEL, is_class_number, number_classes, numbering_of
from rvbench.data.file_lists import FileList, listed_path
from rvbench.data.image_files import SUFFIXES, Scaling, file_images
from rvbench.data.images import Dataset, Images, own_dataset
from rvbench.data.saved_examples import is_example, refuse_training

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")  # the first that has labels is the test set

_TRAIN_WORD = re.compile(r"(?<![a-z])train(ing)?(set|data)?(?![a-z])")
_TEST_WORD = re.compile(r"(?<![a-z])(test(ing)?|val(id(ation)?)?|eval(uation)?|dev|holdout)(set|data)?(?![a-z])")


def open_listed(listed: FileList, data_dir: Path | None, name: str, resize: Scaling | None) -> Dataset:
    """The folders number the classes, so that a class with no listed image does not shift the others."""
    for root in filter(None, (listed.file.parent, data_dir)):
        if listed_path(_split_folder(root, TEST_NAMES) or root, listed.first).is_file():
            return open_folders(root, name, resize, listed)
    raise UserError(
        f"{listed.file} lists {listed.first}, which is not beside it{f' or in {data_dir}' if data_dir else ''}. Give "
        "the folder that holds the class folders as --data-dir."
    )


def open_folders(root: Path, name: str, resize: Scaling | None, listed: FileList | None = None) -> Dataset:
    train, test = _split_folder(root, TRAIN_NAMES), _split_folder(root, TEST_NAMES)
    # With nothing beside it, train/ is the whole dataset; among other folders of images it is a class.
    if train and not test:
        others = [
            folder for folder in _class_folders(root) if folder != train and folder.name.lower() not in TEST_NAMES
        ]
        if not others:
            raise UserError(
                f"{root} has class folders under {train.name}/ but none under test/ or val/. Add them, or give "
                f"{train} itself if the model was not trained on it."
            )
        train = None
    test = test or root
    numbers = _class_numbers(test, train)
    source = f"the folders in {test}" + (f" as listed in {listed.file}" if listed else "")
    about = numbering_of(numbers) | {"source": source, "doubt": _doubt(test, train, list(numbers))}
    if "class_names" not in about and list(numbers.values()) != list(range(len(numbers))):
        about["guessed"] = True
        about["numbering"] = (
            "The numbers in their names are the labels. torchvision's ImageFolder would number them otherwise; for a "
            "model trained with it, give --classes FILE with the names in its order."
        )
    about["listed"] = [listed_path(test, line) for line in listed.lines.values()] if listed else []
    about["adversarial"] = is_example(next(_pictures(test)))

    def load(folder: Path) -> Images:
        if listed and folder == test:
            rows = listed.labelled(folder, numbers)
        else:
            rows = {path: numbers[part.name] for part in _class_folders(folder) for path in _pictures(part)}
        if folder == test:
            _require_one_class_each(rows)
        return file_images(list(rows), list(rows.values()), resize)

    if not train and all(is_example(path) for part in _class_folders(test) for path in _pictures(part)):
        return own_dataset(name, partial(load, test), partial(refuse_training, test), **about)
    return own_dataset(name, partial(load, test), partial(load, train) if train else None, **about)


def _require_one_class_each(rows: dict[Path, int]) -> None:
    """Photos with several tags are copied into the folder of each. A few such copies are a dataset's usual noise."""
    names, labels = Counter(path.name for path in rows), defaultdict(set)
    sizes = {path: (path.name, path.stat().st_size) for path in rows if names[path.name] > 1 and path.is_file()}
    alike = Counter(sizes.values())
    for path, size in sizes.items():
        if alike[size] > 1:
            labels[path.name, hashlib.sha256(path.read_bytes()).digest()].add(rows[path])
    copied = [name for (name, _), classes in labels.items() if len(classes) > 1]
    if len(copied) > max(1, len(rows) // 100):
        raise UserError(f"{len(copied)} images, such as {copied[0]}, lie in several class folders. {ONE_LABEL}")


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
        return number_classes([*names, *tested])
    if unknown := sorted(set(tested) - set(names)):
        raise UserError(f"{test / unknown[0]} is a class that {train} does not have. Rename or remove it.")
    return number_classes(names)


def _doubt(test: Path, train: Path | None, names: list[str]) -> str:
    """Why these folders may not be the classes, or may not be all of them."""
    if parts := _parts_of_a_dataset(_class_folders(test)):
        example = next((part for part in parts if _TEST_WORD.search(_words(part))), parts[-1])
        return (
            f"The folders {', '.join(part.name for part in parts[:4])} in {test} look like parts of a dataset, and "
            f"not like classes. Give the folder that holds the class folders, such as {example}, or name the parts "
            "train and test. If they are classes, list them in --classes FILE."
        )
    if all(map(is_class_number, names)):
        return ""
    if len(names) == 1:
        return (
            f"{test} has the single class folder {names[0]}, whose label is unknown. Give the folder that holds all "
            "the class folders, or list the model's classes in --classes FILE."
        )
    for folder in _subfolders(train or test):
        if folder.name not in names and folder.name < names[-1]:
            return (
                f"{folder} has no images, and the labels of later classes depend on whether it counts. Remove it, or "
                "list the model's classes in --classes FILE."
            )
    return ""


def _parts_of_a_dataset(folders: list[Path]) -> list[Path]:
    """Those that hold the same class folders as another, or that are named like a training set or a test set."""
    inner = {folder: _inner_classes(folder) for folder in folders}
    counts = Counter(name for names in inner.values() for name in names)
    training, testing = ([each for each in folders if word.search(_words(each))] for word in (_TRAIN_WORD, _TEST_WORD))
    # ImageNet has a bullet train and a test tube, so among many folders a name alone means nothing.
    is_split = bool(training and testing) and len(folders) <= len(training + testing) + 2
    return [
        folder
        for folder, names in inner.items()
        if any(counts[name] > 1 for name in names) or (folder in training + testing and (is_split or names))
    ]


def _inner_classes(folder: Path) -> list[str]:
    """The names where the folder first branches. Archives often unpack to a folder within a folder."""
    inner = _class_folders(folder)
    if len(inner) == 1:
        return [] if inner[0].is_symlink() else _inner_classes(inner[0])
    return [each.name for each in inner]


def _words(folder: Path) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", folder.name).lower()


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
