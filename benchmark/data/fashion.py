"""Fashion-MNIST (Xiao et al., 2017) from its IDX files, compressed or not."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor

from rvbench.core.errors import UserError
from rvbench.data.download import Download, data_cache, fetch, find_folder
from rvbench.data.images import Images, TensorImages

CLASSES = ["T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]

# MNIST's files have the same names and sizes, and copies are recompressed, so the first labels identify the data.
FIRST_LABELS = {"train": [9, 0, 0, 3, 0, 2, 7, 2], "t10k": [9, 2, 1, 1, 6, 1, 4, 6]}


def load_fashion(split: str, data_dir: Path | None) -> Images:
    """`split` is 'train' or 't10k'."""
    images, labels = f"{split}-images-idx3-ubyte", f"{split}-labels-idx1-ubyte"
    names = ["fashion-mnist", "FashionMNIST/raw", "raw"]
    folder = find_folder(data_dir, names, [images, f"{images}.gz"]) or data_cache() / names[0]
    if folder == data_cache() / names[0] and not all(_stored(folder / name).is_file() for name in (images, labels)):
        from torchvision.datasets import FashionMNIST

        files = [Download(FashionMNIST.mirrors[0] + file, md5) for file, md5 in FashionMNIST.resources]
        fetch("fashion-mnist", files, folder)
    x, y = _read_idx(_stored(folder / images), 3), _read_idx(_stored(folder / labels), 1).long()
    if len(x) != len(y) or y[:8].tolist() != FIRST_LABELS[split]:
        raise UserError(
            f"{folder} holds another dataset under Fashion-MNIST's file names, perhaps MNIST. Correct --data-dir."
        )
    return TensorImages(x[:, None], y)


def _stored(plain: Path) -> Path:
    return plain if plain.is_file() else plain.with_suffix(".gz")


def _read_idx(path: Path, dimensions: int) -> Tensor:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{dimensions + 1}I", content)
        values = bytearray(content[4 * (dimensions + 1) :])
        if magic != 0x800 + dimensions or len(values) != math.prod(shape):
            raise ValueError("its header does not match its content")
        return torch.frombuffer(values, dtype=torch.uint8).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UserError(f"Cannot read {path} ({error}). Replace it with a whole copy.") from None
