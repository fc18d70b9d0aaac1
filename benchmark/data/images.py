"""Labelled images, whatever they are read from."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rvbench.core.errors import UserError
from rvbench.core.progress import say
from rvbench.data.sampling import counts_through_classes, grouped_by_class, stratified_order


def as_float(x: Tensor) -> Tensor:
    return x.float() / 255 if x.dtype == torch.uint8 else x


def _empty_batch(shape: tuple[int, ...]) -> Tensor:
    """Float32, aligned to 64 bytes like torch's own tensors.

    It comes from numpy because glibc often cannot give the space of one of torch's aligned blocks to the next of the
    same size. A pass over a set would then take more memory with each batch.
    """
    count = math.prod(shape)
    values = np.empty(count + 16, np.float32)
    start = -values.ctypes.data % 64 // 4
    return torch.from_numpy(values[start : start + count]).view(shape)


def describe_shape(shape: tuple[int, ...]) -> str:
    return f"{shape[0]} channel(s) and {shape[1]} x {shape[2]} pixels"


class Images:
    """Images of one shape with int64 labels. Subclasses supply `read`, which may go to disk."""

    def __init__(self, labels: Tensor, shape: tuple[int, ...]) -> None:
        self.labels, self.shape = labels, shape  # shape is (C, H, W)

    def read(self, rows: Tensor) -> Tensor:
        """NCHW on the CPU: uint8, or float32 in [0, 1]."""
        raise NotImplementedError

    def files(self) -> list[Path]:
        """All the image files of the set that these images were taken from."""
        return self.whole.files() if hasattr(self, "whole") else []

    @property
    def are_small(self) -> bool:
        return math.prod(self.shape) <= 3 * 64 * 64

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Float32 images in [0, 1], and their labels."""
        rows = torch.arange(len(self))[rows]
        pixels = self.read(rows)
        # Always the plain layout, since channels-last strides select kernels that round differently.
        x = _empty_batch((len(rows), *self.shape)).copy_(pixels)
        return x.div_(255) if pixels.dtype == torch.uint8 else x, self.labels[rows]

    def subset(self, rows: Tensor) -> "Images":
        return Subset(self, rows)

    def slices(self, most: int, values: int = 2**23) -> Iterator[slice]:
        """Fixed, consecutive parts of at most `most` images; fewer where they would hold more than `values` numbers."""
        size = max(1, min(most, values // torch.Size(self.shape).numel()))
        return (slice(start, min(start + size, len(self))) for start in range(0, len(self), size))

    def first(self, n: int, seed: int = 0) -> "Images":
        """The first n images or, where they are grouped by class, a seeded sample in the classes' proportions."""
        if not 0 < n <= len(self):
            raise UserError(f"--n must be between 1 and {len(self)}, the number of images, but is {n}.")
        stops_short = counts_through_classes(self.labels) and len(self.labels[:n].unique()) < len(self.labels.unique())
        if n == len(self) or not (stops_short or grouped_by_class(self.labels)):
            return self.subset(torch.arange(n))
        return self.subset(stratified_order(self.labels, seed)[:n].sort().values)

    @cached_property
    def pixels(self) -> Tensor:
        """All that `read` gives. It is kept because every training and estimate asks for it, and decoding is slow."""
        return self.read(torch.arange(len(self)))

    @cached_property
    def digest(self) -> str:
        """Of the pixels and labels, whichever way they were stored."""
        hasher = hashlib.sha256(repr(tuple(self.shape)).encode())
        for rows in self.slices(1024):
            hasher.update(self[rows][0].numpy().data)
        hasher.update(self.labels.contiguous().numpy().data)
        return hasher.hexdigest()


class TensorImages(Images):
    """Images in memory, already in the form that `read` returns."""

    def __init__(self, x: Tensor, labels: Tensor) -> None:
        super().__init__(labels, tuple(x.shape[1:]))
        self.x = x

    def read(self, rows: Tensor) -> Tensor:
        return self.x[rows]

    @cached_property
    def pixels(self) -> Tensor:
        return self.x


class Subset(Images):
    def __init__(self, whole: Images, rows: Tensor) -> None:
        super().__init__(whole.labels[rows], whole.shape)
        self.whole, self.rows = whole, rows

    def read(self, rows: Tensor) -> Tensor:
        return self.whole.read(self.rows[rows])


class InColour(Images):
    """Grey images with their channel three times, as Pillow converts them to RGB."""

    def __init__(self, grey: Images) -> None:
        super().__init__(grey.labels, (3, *grey.shape[1:]))
        self.whole = grey

    def read(self, rows: Tensor) -> Tensor:
        return self.whole.read(rows).repeat(1, 3, 1, 1)


class Relabelled(Images):
    def __init__(self, whole: Images, table: Tensor) -> None:
        super().__init__(table[whole.labels], whole.shape)
        self.whole, self.table = whole, table

    def read(self, rows: Tensor) -> Tensor:
        return self.whole.read(rows)

    def first(self, n: int, seed: int = 0) -> Images:
        """The same images under any numbering."""
        return Relabelled(self.whole.first(n, seed), self.table)


@dataclass
class Dataset:
    """A named test set and, if there is one, its training set. Each is read when first used."""

    name: str
    load_test: Callable[[], Images]
    load_train: Callable[[], Images] | None = None
    family: str = ""  # selects settings in profiles
    class_names: list[str] = field(default_factory=list)
    source: str = ""  # the folder, columns or arrays that the test images and labels come from
    written: dict[str, int] = field(default_factory=dict)  # the label of each class, by its name in the source
    named_classes: int = 0  # how many classes there are, if each got its label from its place in a list of names
    numbering: str = ""  # a sentence on how the labels were found
    doubt: str = ""  # why the labels are a guess, unless a list of classes has all their names
    guessed: bool = False  # the labels come from names, by a convention that the model's training need not have kept
    adversarial: bool = False  # the images are examples that rvbench saved
    listed: Sequence[Path] = ()  # the files that a CSV or a list names, for training too

    @cached_property
    def test(self) -> Images:
        return self.load_test()

    @cached_property
    def train(self) -> Images:
        if self.load_train is None:
            raise UserError(
                f"{self.name} has only test images. Add a train/ folder, x_train and y_train, or a split column."
            )
        return self.load_train()

    def written_labels(self) -> dict[str, int]:
        self.test  # noqa: B018 (a named dataset learns its class names with its images)
        return self.written or {name: label for label, name in enumerate(self.class_names)}

    def relabelled(self, numbers: dict[str, int]) -> "Dataset":
        """With these labels for the names in `written_labels`."""
        before = self.written_labels()
        table = torch.zeros(max(before.values()) + 1, dtype=torch.int64)
        table[[before[name] for name in numbers]] = torch.tensor(list(numbers.values()))
        return replace(
            self,
            load_test=lambda: Relabelled(self.test, table),
            load_train=(lambda: Relabelled(self.train, table)) if self.load_train else None,
            written=numbers,
            doubt="",
            guessed=False,
        )

    def summary(self) -> str:
        count, classes = len(self.test), len(self.test.labels.unique())
        return (
            f"Read {count:,} test image{'s' * (count > 1)} of {classes:,} class{'es' * (classes > 1)} from "
            f"{self.source or self.name}, with {describe_shape(self.test.shape)}. {self.numbering}"
        ).strip()

    def with_training_set(self) -> "Dataset":
        """Itself if it has one. Otherwise a fixed fifth of each class is for testing, and the rest for training."""
        if self.load_train is not None:
            return self

        def part(testing: bool) -> Images:
            order, count = stratified_order(self.test.labels, seed=0), max(1, len(self.test) // 5)
            if testing:
                say(f"{self.name} has no training set: {count} of its {len(order)} images are held out for testing.")
            return self.test.subset((order[:count] if testing else order[count:]).sort().values)

        about = {name: getattr(self, name) for name in ("class_names", "written", "named_classes", "numbering")}
        name, source = f"{self.name} (held-out fifth)", f"a fifth of {self.source or self.name}"
        return own_dataset(name, lambda: part(True), lambda: part(False), source=source, **about)


def own_dataset(
    name: str, load_test: Callable[[], Images], load_train: Callable[[], Images] | None, **about: Any
) -> Dataset:
    """A user's dataset, whose training set leaves out every copy of a test image."""
    dataset = Dataset(name, load_test, **about)
    if load_train is not None:
        dataset.load_train = lambda: without_tested(load_train(), dataset.test, name)
    return dataset


def without_tested(train: Images, test: Images, name: str) -> Images:
    if train.shape != test.shape:
        raise UserError(
            f"The training images of {name} have {describe_shape(train.shape)}, but its test images have "
            f"{describe_shape(test.shape)}. Make them alike."
        )
    tested = set(_image_digests(test))
    rows = [row for row, digest in enumerate(_image_digests(train)) if digest not in tested]
    if not rows:
        raise UserError(f"Every training image of {name} is also a test image. Give it other images to train on.")
    if len(rows) < len(train):
        say(f"Leaving out {len(train) - len(rows)} training images of {name} that are also test images.")
    return train.subset(torch.tensor(rows)) if len(rows) < len(train) else train


def _image_digests(images: Images) -> Iterator[bytes]:
    return (hashlib.sha256(image).digest() for rows in images.slices(1024) for image in images[rows][0].numpy())
