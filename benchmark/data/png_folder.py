"""8-bit images as class folders of PNG files, which `--dataset` reads back exactly."""

from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from rvbench.core.errors import UserError
from rvbench.core.files import atomic_write
from rvbench.data.images import Images


def _paths(folder: Path, labels: Tensor) -> list[Path]:
    return [folder / str(label) / f"adversarial-{row:06}.png" for row, label in enumerate(labels.tolist())]


def require_room(folder: Path, images: Images) -> None:
    """Other files in the folder would be read back as if they were examples of this run."""
    if images.shape[0] not in (1, 3):
        raise UserError(f"PNG files are for 1 or 3 channels, not {images.shape[0]}. Use --save-adv FILE.npz.")
    files = {path for path in (folder, *folder.rglob("[!.]*")) if path.is_file()}
    if others := files - set(_paths(folder, images.labels)):
        raise UserError(f"{min(others)} is no example of this run. Give --save-adv a new or empty folder.")


def write_pngs(folder: Path, x: Tensor, labels: Tensor) -> None:
    for path, image in zip(_paths(folder, labels), x, strict=True):
        pixels = (image * 255).round().to(torch.uint8).permute(1, 2, 0).squeeze(2)
        with atomic_write(path) as file:
            Image.fromarray(pixels.numpy()).save(file, "PNG")
