"""The datasets that have a name."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from rvbench.core.registry import Registry
from rvbench.data import fashion
from rvbench.data.cifar import open_cifar
from rvbench.data.images import Dataset, Images, TensorImages
from rvbench.data.tiny_imagenet import open_tiny_imagenet

# Each entry takes the folder given as --data-dir, if any.
datasets: Registry[Callable[[Path | None], Dataset]] = Registry("dataset")


@datasets.register("fashion-mini")
def fashion_mini(data_dir: Path | None) -> Dataset:
    """The first 10,000 training and 2,000 test images of Fashion-MNIST (Zalando Research); built in."""

    def load(split: str) -> Images:
        with np.load(Path(__file__).with_name("fashion-mini.npz")) as arrays:
            x, y = torch.from_numpy(arrays[f"x_{split}"]), torch.from_numpy(arrays[f"y_{split}"])
        return TensorImages(x[:, None], y.long())

    return Dataset("fashion-mini", lambda: load("test"), lambda: load("train"), "fashion", fashion.CLASSES)


@datasets.register("fashion-mnist")
def fashion_mnist(data_dir: Path | None) -> Dataset:
    """Fashion-MNIST (Zalando Research): 60,000 training and 10,000 test images, 28 x 28 greyscale."""
    test, train = (partial(fashion.load_fashion, split, data_dir) for split in ("t10k", "train"))
    return Dataset("fashion-mnist", test, train, "fashion", fashion.CLASSES)


@datasets.register("cifar10")
def cifar10(data_dir: Path | None) -> Dataset:
    """CIFAR-10 (Krizhevsky, 2009): 50,000 training and 10,000 test images, 32 x 32."""
    from torchvision.datasets import CIFAR10

    return open_cifar("cifar10", CIFAR10, data_dir)


@datasets.register("cifar100")
def cifar100(data_dir: Path | None) -> Dataset:
    """CIFAR-100 (Krizhevsky, 2009): 50,000 training and 10,000 test images of 100 classes, 32 x 32."""
    from torchvision.datasets import CIFAR100

    return open_cifar("cifar100", CIFAR100, data_dir)


@datasets.register("tiny-imagenet")
def tiny_imagenet(data_dir: Path | None) -> Dataset:
    """Tiny ImageNet (Stanford CS231n): 100,000 training and 10,000 validation images of 200 classes, 64 x 64."""
    return open_tiny_imagenet(data_dir)
