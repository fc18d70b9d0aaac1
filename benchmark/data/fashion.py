"""Fashion-MNIST (Xiao et al., 2017) from its IDX files, compressed or not."""

import gzip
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
    y = _read_idx(_stored(folder / labels), 8, (-1,)).long()
    if y[:8].tolist() != FIRST_LABELS[split]:
        raise UserError(
            f"{folder} holds another dataset under Fashion-MNIST's file names, perhaps MNIST. Correct --data-dir."
        )
    return TensorImages(_read_idx(_stored(folder / images), 16, (len(y), 1, 28, 28)), y)


def _stored(plain: Path) -> Path:
    return plain if plain.is_file() else plain.with_suffix(".gz")


def _read_idx(path: Path, header: int, shape: tuple[int, ...]) -> Tensor:
    """torchvision's reader would first unpack the file beside itself, and --data-dir is never written to."""
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header).view(shape)
    except (OSError, EOFError, ValueError, RuntimeError, zlib.error) as error:
        raise UserError(f"Cannot read {path} ({error}). Replace it with a whole copy.") from None
