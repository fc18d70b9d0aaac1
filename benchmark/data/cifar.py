"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009): the original files, or else the same images as PNG files."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch

from rvbench.core.errors import UserError
from rvbench.core.progress import say
from rvbench.data.download import Download, find_folder, unpacked
from rvbench.data.image_files import FileImages
from rvbench.data.images import Dataset, Images, TensorImages

CLASSES = {"cifar10": 10, "cifar100": 100}
IMAGES = {"train": 50_000, "test": 10_000}


def open_cifar(name: str, reader: Any, data_dir: Path | None) -> Dataset:
    """`reader` is torchvision's class, which checks each file before unpickling it.

    Class names are filled in when the first images are read.
    """
    class_names: list[str] = []

    def load(train: bool) -> Images:
        folder = find_folder(data_dir, [reader.base_folder, f"{name}/{reader.base_folder}"], [reader.meta["filename"]])
        if not folder and data_dir and (pictures := data_dir / name / ("train" if train else "test")).is_dir():
            class_names[:], images = _class_folders(name, pictures)
            return images
        folder = folder or unpacked(name, Download(reader.url, reader.tgz_md5), reader.base_folder, data_dir)
        wanted = reader.train_list if train else reader.test_list
        # The folder may have any name, and only the files of this split need checking.
        in_place = type(reader.__name__, (reader,), {"base_folder": "", "train_list": wanted, "test_list": wanted})
        try:
            split = in_place(folder, train=train)
        except (RuntimeError, OSError):
            raise UserError(
                f"{folder} lacks an intact copy of {', '.join(file for file, _ in wanted)} or "
                f"{reader.meta['filename']}. Delete the folder, or unpack {reader.url} in its place."
            ) from None
        class_names[:] = split.classes
        return TensorImages(torch.from_numpy(split.data).permute(0, 3, 1, 2), torch.tensor(split.targets))

    return Dataset(name, lambda: load(False), lambda: load(True), family=name, class_names=class_names)


def _class_folders(name: str, split: Path) -> tuple[list[str], Images]:
    """The original numbers its classes in alphabetical order too. The order of its images cannot be recovered."""
    paths = sorted(split.glob("[!.]*/[!.]*.png"))
    counts, each = Counter(path.parent.name for path in paths), IMAGES[split.name] // CLASSES[name]
    if list(counts.values()) != [each] * CLASSES[name]:
        raise UserError(
            f"{split} is not a whole {name}: it has {len(paths)} PNG files in {len(counts)} class folders, not {each} "
            f"in each of {CLASSES[name]}. Complete or remove it, or give {split.parent} itself as --dataset."
        )
    if split.name == "test":
        say(f"Reading {name} from {split.parent}. Its order is not the original's, so --n takes other images.")
    return list(counts), FileImages(paths, [row // each for row in range(len(paths))], (3, 32, 32))
