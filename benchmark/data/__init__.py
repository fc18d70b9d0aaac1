"""Test and training images."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor

from rvbench.core.errors import UserError
from rvbench.data.arrays import array_images
from rvbench.data.builtin import datasets
from rvbench.data.classes import numbering_of
from rvbench.data.csv_files import open_csv
from rvbench.data.csv_tables import read_text
from rvbench.data.file_lists import as_file_list
from rvbench.data.folders import open_folders, open_listed
from rvbench.data.image_files import Preprocessing, Resize
from rvbench.data.images import Dataset, Images
from rvbench.data.items import folder_labels, item_images, split_item
from rvbench.data.npz import open_npz
from rvbench.data.tiny_imagenet import open_tiny_imagenet

__all__ = ["Dataset", "Images", "as_dataset", "as_images", "datasets", "listed_files", "open_dataset"]

LISTS = (".csv", ".tsv", ".txt")


def open_dataset(source: str, data_dir: Path | None = None, resize: str | int | Preprocessing | None = None) -> Dataset:
    """A registered name, or else a path. A folder with a dataset's name is reached as ./NAME."""
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    scaling = resize if resize is None or isinstance(resize, Preprocessing) else Resize.parse(resize)
    is_a_word = not suffix and os.sep not in source
    if is_a_word and (not source or not path.exists() or source in datasets.names()):  # listing the names is slow
        dataset = datasets[source](data_dir)
    elif not path.exists():
        raise UserError(f"There is no file or folder {path}. Give a path, or one of {', '.join(datasets.names())}.")
    elif (path / "val" / "val_annotations.txt").is_file() and (path / "wnids.txt").is_file():
        dataset = open_tiny_imagenet(path)
    elif path.is_dir() or suffix in LISTS:
        name = (path.resolve().name if path.is_dir() else path.stem) + (f" at {scaling}" if scaling else "")
        if not path.is_dir() and (listed := as_file_list(path, read_text(path))):
            return open_listed(listed, data_dir, name, scaling)
        return (open_folders if path.is_dir() else open_csv)(path, name, scaling)
    elif suffix == ".npz":
        return open_npz(path, scaling)
    else:
        raise UserError(f"{path} is not a folder, an .npz or a .csv. Unpack it, or save it as one of those.")
    if resize is not None:
        raise UserError(f"--resize is for class folders and CSVs. For {dataset.name}, resize inside the model.")
    return dataset


def as_dataset(
    data: Any,
    n: int | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    resize: str | int | Preprocessing | None = None,
) -> Dataset:
    """Whatever the library takes as data: a name, a path, or what `as_images` takes."""
    if isinstance(data, str | os.PathLike):
        folder = data_dir or os.environ.get("RVBENCH_DATA")
        return open_dataset(os.fspath(data), Path(folder).expanduser() if folder else None, resize)
    if resize is not None:
        raise UserError("--resize is for the path of class folders or a CSV. Resize these images before giving them.")
    return Dataset("data", lambda: as_images(data, n), **numbering_of(folder_labels(data)))


def listed_files(data: Any, data_dir: str | os.PathLike[str] | None = None) -> Sequence[Path]:
    """The image files that `data` names, if it is the path of a CSV or of a list."""
    is_a_list = isinstance(data, str | os.PathLike) and Path(data).suffix.lower() in LISTS
    return as_dataset(data, data_dir=data_dir).listed if is_a_list else ()


def as_images(data: Any, n: int | None = None) -> Images:
    """Data in memory. Given `n`, a long source is read only as far as `first(n)` needs."""
    if isinstance(data, Images):
        return data
    if isinstance(data, Mapping) or _is_pair(data):
        return array_images(*split_item(data), "the data")
    if isinstance(data, Tensor | np.ndarray) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise UserError(f"Expected (images, labels), a Dataset or a DataLoader, but got a {type(data).__name__}.")
    return item_images(data, n)


def _is_pair(data: Any) -> bool:
    """Images and labels, as opposed to a list of two items, whose second starts with an image."""
    if not isinstance(data, tuple | list) or len(data) != 2 or isinstance(data[1], Mapping):
        return False
    start = data[1][0] if isinstance(data[1], tuple | list) and data[1] else None
    return not isinstance(start, Image) and getattr(start, "ndim", 0) < 2
