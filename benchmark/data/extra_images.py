"""Further training images in an .npz file, such as generated ones with the labels that a classifier gave them."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rvbench.core.errors import UserError
from rvbench.data.arrays import array_images
from rvbench.data.images import Images, without_tested
from rvbench.data.npz import opened

NAMES = (("x", "y"), ("image", "label"))  # published sets of generated images use the latter


@dataclass(frozen=True)
class ExtraImages:
    path: Path
    test: Images
    classes: int

    @cached_property
    def digest(self) -> str:
        """Of the file as it is, so that finding trained weights does not unpack millions of images."""
        with opened(self.path, "Give fewer images."), self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @cached_property
    def images(self) -> Images:
        with opened(self.path) as archive:
            if not (names := next((pair for pair in NAMES if set(pair) <= set(archive.files)), None)):
                raise UserError(f"{self.path} must hold x and y, or image and label, not {', '.join(archive.files)}.")
            images = array_images(archive[names[0]], archive[names[1]], str(self.path))
        if images.labels.min() < 0 or images.labels.max() >= self.classes:
            raise UserError(f"The labels in {self.path} must be the dataset's, from 0 to {self.classes - 1}.")
        return without_tested(images, self.test, self.path.name)
