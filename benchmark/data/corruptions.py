"""The common corruptions of Hendrycks and Dietterich (2019), laid out as they were published."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rvbench.core.errors import UserError
from rvbench.data.image_files import FileImages
from rvbench.data.images import Images, InColour, Relabelled, Subset

SEVERITIES = (1, 2, 3, 4, 5)


class ArrayImages(Images):
    """One severity of a CIFAR-C file, read from disk as it is needed."""

    def __init__(self, file: Path, severity: int) -> None:
        pixels, labels = _array(file), _array(file.with_name("labels.npy"))
        if labels.ndim != 1 or labels.dtype.kind not in "iu" or not len(labels) or len(labels) % len(SEVERITIES):
            raise UserError(f"labels.npy in {file.parent} must list whole numbers for 5 severities. Unpack it again.")
        if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] not in (1, 3) or len(pixels) != len(labels):
            raise UserError(
                f"{file} has shape {pixels.shape} of {pixels.dtype}, but a corruption is {len(labels)} uint8 images "
                "with their channels last. Replace or remove it."
            )
        parts = labels.reshape(len(SEVERITIES), -1)
        if (parts != parts[0]).any():
            raise UserError(f"labels.npy in {file.parent} must repeat the same labels 5 times. Unpack it again.")
        self.array = pixels[(severity - 1) * parts.shape[1] : severity * parts.shape[1]]
        super().__init__(torch.from_numpy(parts[0].astype(np.int64)), (pixels.shape[3], *pixels.shape[1:3]))

    def read(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(np.array(self.array[rows.numpy()])).permute(0, 3, 1, 2)


def _array(file: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(file, "r")
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {error}. Unpack it again.") from None


@dataclass(frozen=True)
class Corruptions:
    """Each kind and severity holds the same images, so they are chosen and labelled once, on the `first` set."""

    root: Path

    @cached_property
    def kinds(self) -> dict[str, Path]:
        if (self.root / "labels.npy").is_file():
            found = [file for file in self.root.glob("[!.]*.npy") if file.stem != "labels"]
        else:  # ImageNet-C's archives are often unpacked into a folder each, such as blur/
            places = (*self.root.glob("[!._]*/1/"), *self.root.glob("[!._]*/*/1/"))
            found = [place.parent for place in places if not place.parent.name.isdigit()]
        if not found:
            raise UserError(
                f"There are no corruptions in {self.root}. Give a folder with labels.npy and files like fog.npy, or "
                "with class folders like fog/1/n01440764."
            )
        kinds: dict[str, Path] = {}
        for place in sorted(found):
            if kinds.setdefault(place.stem, place) != place:
                raise UserError(f"{kinds[place.stem]} and {place} are the same corruption. Remove one.")
            if place.is_dir() and (missing := [each for each in SEVERITIES if not (place / str(each)).is_dir()]):
                raise UserError(f"{place} has no folder for severity {missing[0]}. Unpack it again, or remove it.")
        return dict(sorted(kinds.items()))

    @cached_property
    def first(self) -> Images | Path:
        place = next(iter(self.kinds.values()))
        return place / "1" if place.is_dir() else ArrayImages(place, 1)

    def versions_of(self, chosen: Images) -> Iterator[tuple[str, int, Images]]:
        """The images that were chosen from the `first` set, in every kind and severity."""
        for kind, place in self.kinds.items():
            for severity in SEVERITIES:
                yield kind, severity, self._version(chosen, place, severity, torch.arange(len(chosen)), chosen.labels)

    def _version(self, images: Images, place: Path, severity: int, rows: Tensor, labels: Tensor) -> Images:
        if isinstance(images, InColour):
            return InColour(self._version(images.whole, place, severity, rows, labels))
        if isinstance(images, Subset | Relabelled):
            rows = images.rows[rows] if isinstance(images, Subset) else rows
            return self._version(images.whole, place, severity, rows, labels)
        if isinstance(images, FileImages) and isinstance(self.first, Path):
            names = (images.paths[row].relative_to(self.first.absolute()) for row in rows.tolist())
            paths = [place / str(severity) / name for name in names]
            return images.with_files(paths, labels.tolist())
        version = ArrayImages(place, severity).subset(rows)
        if version.shape != images.shape:
            raise UserError(f"The images in {place} have another size than the other corruptions. Remove it.")
        version.labels = labels
        return version
