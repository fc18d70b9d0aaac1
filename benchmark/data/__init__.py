"""Test and training images."""

from pathlib import Path
from typing import Any

from rvbench.data.builtin import datasets
from rvbench.data.images import Dataset, Images, TensorImages
from rvbench.data.npz import open_npz

__all__ = ["Dataset", "Images", "as_images", "datasets", "open_dataset"]


def open_dataset(source: str, data_dir: Path | None = None) -> Dataset:
    if source.endswith(".npz"):
        return open_npz(Path(source))
    return datasets[source](data_dir)


def as_images(data: Any) -> Images:
    return data if isinstance(data, Images) else TensorImages(data[0].detach().cpu(), data[1].cpu())
