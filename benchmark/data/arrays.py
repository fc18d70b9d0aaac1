"""Pixels and labels as people hold them in memory, checked and brought to one form."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rvbench.core.errors import UserError
from rvbench.data.classes import ONE_LABEL
from rvbench.data.images import Images, TensorImages
from rvbench.data.limits import check_image_size

ROUNDING = 1e-3  # one step of float16 at 1, and a quarter of a grey level


def array_images(x: Any, y: Any, source: str) -> Images:
    pixels, labels = as_pixels(x, source), as_labels(y, source)
    if len(pixels) != len(labels):
        raise UserError(f"{source} has {len(pixels)} images but {len(labels)} labels. Give one label for each image.")
    return TensorImages(pixels, labels)


def as_pixels(x: Any, source: str) -> Tensor:
    """NCHW on the CPU: uint8, or float32 in [0, 1]."""
    pixels = _as_tensor(x, f"The images of {source}")
    if pixels.numel() == 0:
        raise UserError(f"{source} has no images. Give at least one.")
    pixels = _channels_first(pixels, source, from_torch=isinstance(x, Tensor))
    check_image_size(pixels.shape[2], pixels.shape[3], source)
    if pixels.dtype == torch.uint8:
        return pixels
    if not pixels.is_floating_point():
        raise UserError(
            f"The images of {source} have type {str(pixels.dtype).removeprefix('torch.')}, whose white is unknown. "
            "Convert them to uint8 if they run from 0 to 255, or else to floats in [0, 1]."
        )
    return _in_unit_range(pixels.float(), source)


def as_labels(y: Any, source: str) -> Tensor:
    """Class numbers (N,) in int64, from whole numbers of any type, a column of them, or one-hot rows."""
    labels = _as_tensor(y, f"The labels of {source}")
    labels = labels if labels.is_floating_point() else labels.long()
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 2 and ((labels == 0) | (labels == 1)).all() and (labels.sum(1) == 1).all():
        return labels.argmax(1)
    if labels.ndim != 1:
        cure = "Give one class number for each image; for soft labels, that is y.argmax(1)."
        raise UserError(
            f"The labels of {source} have shape {tuple(labels.shape)} and are not one-hot rows. "
            + (cure if _are_soft(labels) else ONE_LABEL)
        )
    if (wrong := labels[(labels != labels.long()) | (labels < 0)]).numel():
        raise UserError(f"{source} has the label {wrong[0].item():g}. Labels must be whole numbers, counted from 0.")
    return labels.long()


def _are_soft(labels: Tensor) -> bool:
    """Rows of probabilities with one likeliest class. Several labels can also be scaled to sum to 1, but then tie."""
    if labels.ndim != 2 or not labels.numel():
        return False
    is_distribution = (labels >= 0).all() and ((labels.sum(1) - 1).abs() < 0.01).all()
    return bool(is_distribution and ((labels == labels.amax(1, keepdim=True)).sum(1) == 1).all())


def _as_tensor(values: Any, what: str) -> Tensor:
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            values = torch.stack(list(values))
        if isinstance(values, Tensor):
            return values.detach().cpu().as_subclass(Tensor)
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"found {array.dtype.name}")
        # torch takes neither negative strides, nor a foreign byte order, nor memory that is read-only.
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"{what} are not one array of numbers ({error}). Give images of one size, and class numbers as labels."
        ) from None


def _channels_first(x: Tensor, source: str, from_torch: bool) -> Tensor:
    if x.ndim == 3:
        return x[:, None]
    if x.ndim != 4:
        raise UserError(
            f"The images of {source} have shape {tuple(x.shape)}. Reshape them to (N, C, H, W), (N, H, W, C) or, "
            "for greyscale, (N, H, W). Signals go as (N, channels, length)."
        )
    _, first, middle, last = x.shape
    nchw, nhwc = first in (1, 3), last in (1, 3)
    if not (nchw or nhwc):  # other bands, as in satellite images
        nchw = first < min(middle, last, 17)
        nhwc = last < min(first, middle, 17) and (first == middle or not from_torch)
    # Tiny patches of many bands also look like long, thin images.
    nchw |= nhwc and (middle == last or middle in (1, 3))
    nhwc |= nchw and first == middle == 3
    if nhwc and not nchw:
        return x.permute(0, 3, 1, 2)
    if nchw == nhwc and not from_torch:
        raise UserError(
            f"The images of {source} have shape {tuple(x.shape)}, which could be (N, C, H, W) or (N, H, W, C). "
            "Pass them to rvbench.evaluate as a torch tensor in the order (N, C, H, W)."
        )
    return x


def _in_unit_range(x: Tensor, source: str) -> Tensor:
    low, high = x.min().item(), x.max().item()
    if low >= 0 and high <= 1:
        return x
    if low >= -ROUNDING and high <= 1 + ROUNDING:
        return x.clamp(0, 1)
    if not np.isfinite([low, high]).all():
        raise UserError(f"The images of {source} hold NaN or infinite values. Remove or mend those images.")
    if low >= -ROUNDING and high > 16:
        cure = (
            "If they run from 0 to 255, divide them by 255. If the model takes them at that scale, also give "
            "--mean 0 --std 1/255."
        )
    elif low > -0.25 and high < 1.25:
        cure = (
            "If a mean was subtracted, give the images as they were before, with --mean and --std. Only if resizing or "
            "noise made them overshoot, clip them to [0, 1]."
        )
    else:
        cure = (
            "They look normalised, which would change the meaning of eps. Give the images as they were before, and "
            "normalise inside the model, or with --mean and --std."
        )
    raise UserError(f"The images of {source} run from {low:.4g} to {high:.4g}, but floats must be in [0, 1]. {cure}")
