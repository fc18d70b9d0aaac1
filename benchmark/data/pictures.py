"""Image files, decoded when they are asked for."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from rvbench.core.errors import UserError
from rvbench.data.images import Images


class FileImages(Images):
    def __init__(self, paths: Sequence[Path], labels: Sequence[int], shape: tuple[int, ...]) -> None:
        super().__init__(torch.tensor(labels, dtype=torch.int64), shape)
        self.paths = paths

    def read(self, rows: Tensor) -> Tensor:
        x = torch.empty(len(rows), *self.shape, dtype=torch.uint8)
        for place, row in enumerate(rows.tolist()):
            with _opened(self.paths[row]) as picture:
                x[place] = torch.from_numpy(np.array(picture.convert("RGB"))).permute(2, 0, 1)
        return x


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as picture:
            yield picture
    except OSError as error:
        raise UserError(f"Cannot read the image {path} ({error}). Replace or remove it.") from None
