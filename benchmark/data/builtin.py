"""The datasets that have a name."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from rvbench.core.registry import Registry
from rvbench.data.images import Dataset, Images, TensorImages

# Each entry takes the folder given as --data-dir, if any.
datasets: Registry[Callable[[Path | None], Dataset]] = Registry("dataset")

FASHION_CLASSES = ["T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


@datasets.register("fashion-mini")
def fashion_mini(data_dir: Path | None) -> Dataset:
    """The first 10,000 training and 2,000 test images of Fashion-MNIST (Zalando Research); built in."""

    def load(split: str) -> Images:
        with np.load(Path(__file__).with_name("fashion-mini.npz")) as arrays:
            x, y = torch.from_numpy(arrays[f"x_{split}"]), torch.from_numpy(arrays[f"y_{split}"])
        return TensorImages(x[:, None], y.long())

    return Dataset("fashion-mini", lambda: load("test"), lambda: load("train"), "fashion", FASHION_CLASSES)
