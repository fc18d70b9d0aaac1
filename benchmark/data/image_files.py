"""Image files, decoded when they are asked for."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from rvbench.core.devices import is_out_of_memory
from rvbench.core.errors import UserError
from rvbench.core.progress import progress_bar
from rvbench.data.arrays import as_pixels
from rvbench.data.decoded import Decoded
from rvbench.data.images import Images, as_float, describe_shape
from rvbench.data.limits import check_image_size, image_too_large
from rvbench.data.saved_examples import is_example

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
MOST_THREADS = 8  # each holds a photo at its full size

# The last few cannot be read. They are listed so that such an image is named, and not passed over as a stray file.
SUFFIXES = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|p[bgnp]m|avif|hei[cf]|jxl|jp2|dcm)$", re.IGNORECASE)


@dataclass(frozen=True)
class Resize:
    """torchvision's Resize(side) and CenterCrop(crop), as they act on a Pillow image."""

    side: int
    crop: int

    @classmethod
    def parse(cls, text: str | int) -> "Resize":
        match = re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", str(text).strip())
        if not match or not 0 < int(match[2] or match[1]) <= int(match[1]):
            raise UserError(
                f"--resize takes a side, and then perhaps a smaller crop, like 224 or 256:224, or the word "
                f"model, not {text!r}."
            )
        check_image_size(int(match[1]), int(match[1]), f"--resize {text}")
        return cls(int(match[1]), int(match[2] or match[1]))

    @property
    def size(self) -> tuple[int, int]:
        return self.crop, self.crop

    def __str__(self) -> str:
        return f"{self.side}" if self.side == self.crop else f"{self.side}:{self.crop}"

    def __call__(self, picture: Image.Image) -> Image.Image:
        from torchvision.transforms.functional import center_crop, resize

        check_image_size(self.side, self.side * max(picture.size) // min(picture.size), "once resized, it")
        return center_crop(resize(picture, self.side), self.crop)


@dataclass(frozen=True)
class Preprocessing:
    """A model's own way of scaling and cropping a photo. Two with the same `settings` are equal."""

    settings: str
    transform: Callable[[Image.Image], Image.Image] = field(compare=False)
    channels: int = 3

    @cached_property
    def size(self) -> tuple[int, int]:
        wide, tall = (self(Image.new("RGB", size)).size for size in ((400, 300), (300, 500)))
        if wide != tall:
            raise UserError("The model's preprocessing leaves photos in different sizes. Give one, like --resize 224.")
        return wide[1], wide[0]

    def __str__(self) -> str:
        return "the model's " + " x ".join(map(str, dict.fromkeys(self.size)))

    def __call__(self, picture: Image.Image) -> Image.Image:
        check_image_size(512, 512 * max(picture.size) // min(picture.size), "once resized, it")
        if picture.mode == "F":
            picture = picture.point(lambda grey: grey * 255 + 0.5)
        return self.transform(picture.convert("RGB" if self.channels == 3 else "L"))


Scaling = Resize | Preprocessing


class MixedSizes(UserError):
    pass


class FileImages(Images):
    def __init__(
        self, paths: Sequence[Path], labels: Sequence[int], shape: tuple[int, ...], resize: Scaling | None = None
    ) -> None:
        super().__init__(torch.tensor(labels, dtype=torch.int64), shape)
        self.paths, self.resize = [path.absolute() for path in paths], resize
        self._decoded: Decoded[Path] = Decoded()

    def files(self) -> list[Path]:
        return self.paths

    def with_files(self, paths: Sequence[Path], labels: Sequence[int]) -> "FileImages":
        """Files that are read in the same way. One that is in several such sets is decoded once for all."""
        other = FileImages(paths, labels, self.shape, self.resize)
        other._decoded = self._decoded
        return other

    def read(self, rows: Tensor) -> Tensor:
        return stacked(self._decoded.get([self.paths[row] for row in rows.tolist()], self._decode), self.shape)

    def _decode(self, paths: list[Path]) -> list[Tensor]:
        """`map` answers in order, so an error names the first bad file, whichever thread fails first."""
        with _ignoring_flaws():
            if not self.resize and max(self.shape) <= 64:  # threads would only wait for Python's lock
                return list(map(self._read_one, paths))
            parts = (paths[start : start + 1024] for start in range(0, len(paths), 1024))  # each task takes memory
            with ThreadPoolExecutor(min(MOST_THREADS, torch.get_num_threads())) as pool:
                return [x for part in parts for x in pool.map(self._read_one, part)]

    def _read_one(self, path: Path) -> Tensor:
        with _opened(path) as picture:
            is_scaled = is_example(path) and (picture.height, picture.width) == self.shape[1:]
            x = picture_pixels(ImageOps.exif_transpose(picture), self.shape[0], None if is_scaled else self.resize)
        if x.shape != self.shape:
            raise UserError(f"{path} has {describe_shape(x.shape)}, not {describe_shape(self.shape)}. Replace it.")
        return x


def file_images(paths: Sequence[Path], labels: Sequence[int], resize: Scaling | None) -> Images:
    """Only headers are read here. The images have one channel if all are greyscale, and otherwise three."""
    channels, sizes = 1, {}
    with _ignoring_flaws(), progress_bar("Checking images", len(paths)) as bar:
        for path in paths:
            with _opened(path) as picture:
                sizes[resize.size if resize else _upright_size(picture)] = path
                channels = 3 if channels == 3 else channels_of(picture)
            if len(sizes) > 1:
                both = " but ".join(f"{file} is {height} x {width}" for (height, width), file in sizes.items())
                raise MixedSizes(
                    f"The images differ in size: {both}. Give the size that the model was trained with: --resize 224 "
                    "scales each shorter side to 224 and crops the centre, and --resize 256:224 is usual for ImageNet."
                )
            bar.update()
    channels = resize.channels if isinstance(resize, Preprocessing) else channels
    return FileImages(paths, labels, (channels, *next(iter(sizes))), resize)


def channels_of(picture: Image.Image) -> int:
    if picture.mode in ("P", "PA"):
        palette = picture.getpalette() or []
        return 1 if palette[0::3] == palette[1::3] == palette[2::3] else 3
    return 1 if Image.getmodebase(picture.mode) == "L" else 3


def picture_pixels(picture: Image.Image, channels: int, resize: Scaling | None = None) -> Tensor:
    """CHW: uint8, or float32 in [0, 1] for greyscale of more than 8 bits. Alpha is dropped, as torchvision does."""
    if picture.mode[0] in "IF":  # Pillow's own conversion would clip these at 255
        scale = 1 if picture.mode == "F" else 65535
        grey = as_pixels((np.asarray(picture, np.float32) / np.float32(scale))[None], "this file")
        picture = Image.fromarray(grey[0, 0].numpy())
    else:
        picture = picture.convert("RGB" if channels == 3 else "L")
    x = torch.from_numpy(np.atleast_3d(np.array(resize(picture) if resize else picture))).permute(2, 0, 1)
    return (x.clamp(0, 1) if x.is_floating_point() else x).expand(channels, -1, -1)


def stacked(images: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
    """In uint8 where all of them are. Grey images among colour ones have their channel repeated."""
    if not images:
        return torch.empty(0, *shape, dtype=torch.uint8)
    images = [x.expand(shape) for x in images]
    return torch.stack(list(images if all(x.dtype == torch.uint8 for x in images) else map(as_float, images)))


def _upright_size(picture: Image.Image) -> tuple[int, int]:
    # PNG's own getexif decodes the whole image, and TIFF reports its size already turned.
    turned = picture.format != "TIFF" and Image.Image.getexif(picture).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (picture.width, picture.height) if turned else (picture.height, picture.width)


def _ignoring_flaws() -> warnings.catch_warnings:
    """Pillow warns of flaws in metadata, which do not concern the pixels. Only one thread may swap the filters."""
    return warnings.catch_warnings(action="ignore")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_available_formats()) as picture:
            check_image_size(picture.height, picture.width, "it")
            if picture.mode == "I" and picture.format == "TIFF":
                raise ValueError("it holds signed or 32-bit integers, whose white is unknown")
            yield picture
    except Image.DecompressionBombError:
        raise image_too_large(path) from None
    except Exception as error:  # Pillow's decoders raise many kinds
        if is_out_of_memory(error):
            raise
        unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = f"it is damaged, or not one of {', '.join(FORMATS)}" if unknown else str(error).rstrip(".")
        raise UserError(f"Cannot read the image {path}: {reason}. Replace or remove it.") from None


@cache
def _available_formats() -> list[str]:
    """Never all of Pillow's: it hands some, such as EPS, to other programs."""
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]
