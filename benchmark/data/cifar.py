"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), read by torchvision, which checks each file before unpickling it."""

from pathlib import Path
from typing import Any

import torch

from rvbench.core.errors import UserError
from rvbench.data.download import Download, find_folder, unpacked
from rvbench.data.images import Dataset, Images, TensorImages


def open_cifar(name: str, reader: Any, data_dir: Path | None) -> Dataset:
    """`reader` is torchvision's class. Class names are filled in when the first images are read."""
    class_names: list[str] = []

    def load(train: bool) -> Images:
        folder = find_folder(data_dir, [reader.base_folder, f"{name}/{reader.base_folder}"], [reader.meta["filename"]])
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

    return Dataset(name, lambda: load(False), lambda: load(True), class_names=class_names)
