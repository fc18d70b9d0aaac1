"""8-bit images as class folders of PNG files, which `--dataset` reads back exactly."""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from rvbench.core.errors import UserError
from rvbench.core.outputs import require_replaceable, write_output
from rvbench.data.classes import is_class_number
from rvbench.data.images import Images
from rvbench.data.saved_examples import example_name


def png_paths(folder: Path, labels: Tensor, class_names: Sequence[str]) -> list[Path]:
    """A folder is named by its label, unless the classes' own names are numbers, as which it would be read."""
    is_named = len(class_names) > labels.max() and all(map(is_class_number, class_names))
    names = [class_names[label] if is_named else str(label) for label in labels.tolist()]
    return [folder / name / example_name(row) for row, name in enumerate(names)]


def require_room(folder: Path, images: Images, class_names: Sequence[str]) -> None:
    """Other files in the folder would be read back as if they were examples of this run."""
    if images.shape[0] not in (1, 3):
        raise UserError(f"PNG files are for 1 or 3 channels, not {images.shape[0]}. Use --save-adv FILE.npz.")
    files = {path for path in (folder, *folder.rglob("[!.]*")) if path.is_file()}
    paths = png_paths(folder, images.labels, class_names)
    if others := files - set(paths):
        raise UserError(f"{min(others)} is no example of this run. Give --save-adv a new or empty folder.")
    for path in paths:
        require_replaceable(path)


def write_pngs(folder: Path, x: Tensor, labels: Tensor, class_names: Sequence[str]) -> None:
    for path, image in zip(png_paths(folder, labels, class_names), x, strict=True):
        pixels = (image * 255).round().to(torch.uint8).permute(1, 2, 0).squeeze(2)
        with write_output(path) as file:
            Image.fromarray(pixels.numpy()).save(file, "PNG")
