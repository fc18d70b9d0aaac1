"""Labelled images, whatever they are read from."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from rvbench.core.errors import UserError


class Images:
    """Images of one shape with int64 labels. Subclasses supply `read`, which may go to disk."""

    def __init__(self, labels: Tensor, shape: tuple[int, ...]) -> None:
        self.labels, self.shape = labels, shape  # shape is (C, H, W)

    def read(self, rows: Tensor) -> Tensor:
        """NCHW on the CPU: uint8, or float32 in [0, 1]."""
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Float32 images in [0, 1], and their labels."""
        rows = torch.arange(len(self))[rows]
        x = self.read(rows).contiguous()
        return x / 255 if x.dtype == torch.uint8 else x, self.labels[rows]

    def subset(self, rows: Tensor) -> "Images":
        return Subset(self, rows)

    def slices(self, most: int) -> Iterator[slice]:
        """Fixed, consecutive parts of at most `most` images; fewer where images are large, to bound memory."""
        size = max(1, min(most, 2**23 // torch.Size(self.shape).numel()))
        return (slice(start, min(start + size, len(self))) for start in range(0, len(self), size))

    def first(self, n: int, seed: int = 0) -> "Images":
        """The first n images or, where they are sorted by class, a seeded sample in the classes' proportions."""
        if not 0 < n <= len(self):
            raise UserError(f"--n must be between 1 and {len(self)}, the number of images, but is {n}.")
        counts = self.labels.unique_consecutive(return_counts=True)[1]
        if n == len(self) or len(counts) > len(self.labels.unique()):
            return self.subset(torch.arange(n))
        generator = torch.Generator().manual_seed(seed)
        turn = torch.cat([(torch.randperm(count, generator=generator) + 0.5) / count for count in counts.tolist()])
        return self.subset(turn.argsort(stable=True)[:n].sort().values)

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


class Subset(Images):
    def __init__(self, whole: Images, rows: Tensor) -> None:
        super().__init__(whole.labels[rows], whole.shape)
        self.whole, self.rows = whole, rows

    def read(self, rows: Tensor) -> Tensor:
        return self.whole.read(self.rows[rows])


@dataclass
class Dataset:
    """A named test set and, if there is one, its training set. Each is read when first used."""

    name: str
    load_test: Callable[[], Images]
    load_train: Callable[[], Images]  # raises UserError where the source has no training images
    family: str = ""  # selects settings in profiles
    class_names: list[str] = field(default_factory=list)

    @cached_property
    def test(self) -> Images:
        return self.load_test()

    @cached_property
    def train(self) -> Images:
        return self.load_train()
