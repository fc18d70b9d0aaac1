"""A torch Dataset, a DataLoader, or any other iterable of images with labels."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from rvbench.core.errors import UserError
from rvbench.core.seeds import seeded
from rvbench.data.arrays import as_labels, as_pixels
from rvbench.data.decoded import Decoded
from rvbench.data.image_files import channels_of, picture_pixels, stacked
from rvbench.data.images import Images, TensorImages, describe_shape
from rvbench.data.limits import check_archive_size
from rvbench.data.sampling import counts_through_classes, grouped_by_class

IMAGE_KEYS = ("x", "image", "images", "img", "pixel_values")
LABEL_KEYS = ("y", "label", "labels", "target")
LOOK_AHEAD = 256  # labels read beyond a small n, to tell whether the source is sorted by class


class ItemImages(Images):
    """The first items of an indexable dataset. Their images are read when they are asked for."""

    def __init__(self, dataset: Any, n: int | None) -> None:
        first = _item(dataset, 0)[0]
        if not torch.equal(first, _item(dataset, 0)[0]):
            raise UserError("The dataset gives another image each time it is read. Remove its random transforms.")
        labels, shape = _listed_labels(dataset), tuple(first.shape)
        if labels is None:
            checked = _alike((_item(dataset, row) for row in range(len(dataset))), first.shape)
            shapes, numbers = zip(*((tuple(x.shape), label) for x, label in _enough(checked, n)), strict=True)
            labels, shape = torch.tensor(numbers), max(shapes)
        super().__init__(labels, shape)
        self.dataset = dataset
        self._decoded: Decoded[int] = Decoded()

    def read(self, rows: Tensor) -> Tensor:
        return stacked(self._decoded.get(rows.tolist(), self._decode), self.shape)

    def _decode(self, rows: list[int]) -> list[Tensor]:
        """On one thread, because each item seeds the global generators."""
        images = []
        for row, (x, label) in zip(rows, _alike((_item(self.dataset, row) for row in rows), self.shape), strict=True):
            if label != self.labels[row]:
                raise UserError(
                    f"Item {row} of the dataset has the label {label}, but its targets or an earlier reading gave "
                    f"{int(self.labels[row])}. Make them agree."
                )
            images.append(x.clone())  # the dataset may reuse its buffer
        if any(len(x) > self.shape[0] for x in images):
            raise UserError(
                "The dataset starts with grey images and goes on with colour ones. Convert them all to RGB."
            )
        return images


def item_images(data: Any, n: int | None) -> Images:
    """All of the images, or at least as many as `Images.first(n)` needs."""
    with seeded("data"):
        if isinstance(data, DataLoader):
            if not _only_batches(data):
                return _gathered(data, n, batched=data.batch_sampler is not None)
            # Its images in the dataset's order: shuffling would only make runs differ, and drop_last lose images.
            rows = sorted(data.sampler if data.batch_size else chain.from_iterable(data.batch_sampler or ()))
            data = data.dataset if rows == list(range(len(data.dataset))) else Subset(data.dataset, rows)  # type: ignore[arg-type]
        if isinstance(data, IterableDataset | list | tuple) or not hasattr(data, "__getitem__"):
            return _gathered(data, n, batched=False)
        if not hasattr(data, "__len__") or len(data) == 0:
            raise UserError("The dataset has no images, or no __len__. Give at least one image.")
        return ItemImages(data, n)


def folder_labels(data: Any) -> dict[str, int]:
    """The label that a torchvision ImageFolder, or a part or a loader of one, gives to each of its folders."""
    while isinstance(data, Subset) or (isinstance(data, DataLoader) and _only_batches(data)):
        data = data.dataset
    if not hasattr(data, "class_to_idx"):
        return {}
    from torchvision.datasets import DatasetFolder

    if type(data).__getitem__ is not DatasetFolder.__getitem__ or data.target_transform:
        return {}
    # Its samples decide, because people correct those and leave class_to_idx as it was.
    root = Path(getattr(data, "split_folder", data.root))
    pairs = {(Path(file).parent, label) for file, label in data.samples}
    if not all(root in folder.parents for folder, _ in pairs):
        return {}
    named = {(folder.relative_to(root).parts[0], int(label)) for folder, label in pairs}
    return dict(sorted(named)) if len(dict(named)) == len(named) else {}


def split_item(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        if len(keys := [key for key in LABEL_KEYS if key in item]) > 1 and not all(
            np.array_equal(item[key], item[keys[0]]) for key in keys
        ):
            raise UserError(f"The data has the keys {' and '.join(keys)}, which differ. Keep the one with the classes.")
        found = [next((item[key] for key in keys if key in item), None) for keys in (IMAGE_KEYS, LABEL_KEYS)]
        if all(part is not None for part in found):
            return found[0], found[1]
    elif isinstance(item, tuple | list) and len(item) >= 2:
        return item[0], item[1]
    raise UserError(
        f"Expected images with labels, but got a {type(item).__name__} without both. Give a pair (image, label), or "
        "a dict with the keys 'image' and 'label'."
    )


def _only_batches(loader: DataLoader) -> bool:
    plain = type(loader) is DataLoader and loader.collate_fn is default_collate and loader.batch_sampler is not None
    return plain and not isinstance(loader.dataset, IterableDataset)


def _listed_labels(dataset: Any) -> Tensor | None:
    """Labels without decoding any image. Only torchvision's own datasets are known to return what they list."""
    unchanged = type(dataset).__module__.startswith("torchvision.") and not getattr(dataset, "target_transform", True)
    if not (unchanged and hasattr(dataset, "targets")):
        return None
    # People filter or relabel the samples of an ImageFolder, and leave its targets as they were.
    labels = [label for _, label in dataset.samples] if hasattr(dataset, "samples") else dataset.targets
    return as_labels(labels, "the dataset") if len(labels) == len(dataset) else None


def _item(dataset: Any, row: int) -> tuple[Tensor, int]:
    with seeded("item", row):  # so that a random transform gives the attack the image that was scored clean
        return _single(*split_item(dataset[row]))


def _single(image: Any, label: Any) -> tuple[Tensor, int]:
    number = int(as_labels([label], "the dataset"))
    if isinstance(image, Image.Image):
        return picture_pixels(image, channels_of(image)), number
    return as_pixels(image[None] if isinstance(image, Tensor) else [image], "the dataset")[0], number


def _gathered(source: Iterable[Any], n: int | None, batched: bool) -> Images:
    """What can be read only in order is held in memory."""

    def items() -> Iterator[tuple[Tensor, int]]:
        for x, y in map(split_item, source):
            if not batched and getattr(x, "ndim", 0) != 4:
                yield _single(x, y)
                continue
            pixels, labels = as_pixels(x, "a batch"), as_labels(y, "a batch")
            if len(pixels) != len(labels):
                raise UserError(f"A batch has {len(pixels)} images but {len(labels)} labels. Give one for each.")
            yield from zip(pixels, labels.tolist(), strict=True)

    images, labels = [], []
    for x, label in _enough(_alike(items()), n):
        images.append(x.clone())  # the source may reuse its buffer
        labels.append(label)
        check_archive_size(len(images) * x.nbytes, "The data")
    if not images:
        raise UserError("The data has no images. Give at least one.")
    return TensorImages(stacked(images, max(x.shape for x in images)), torch.tensor(labels))


def _alike(items: Iterator[tuple[Tensor, int]], shape: tuple[int, ...] = ()) -> Iterator[tuple[Tensor, int]]:
    for x, label in items:
        shape = shape or x.shape
        if x.shape != shape and (x.shape[1:] != shape[1:] or {len(x), shape[0]} != {1, 3}):
            raise UserError(
                f"The dataset's first image has {describe_shape(shape)}, but another has {describe_shape(x.shape)}. "
                "Give it a transform that makes them alike, such as Resize and CenterCrop."
            )
        yield x, label


def _enough(items: Iterator[tuple[Tensor, int]], n: int | None) -> Iterator[tuple[Tensor, int]]:
    """All of the items, unless the first of them show that the classes are mixed."""
    if n is not None and n > 0:
        seen = []
        for x, label in islice(items, max(n, LOOK_AHEAD)):
            seen.append(label)
            yield x, label
        labels = torch.tensor(seen)
        if len(set(seen)) > 1 and not (grouped_by_class(labels) or counts_through_classes(labels)):
            return
    yield from items
