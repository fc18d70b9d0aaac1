"""Training images, held on the device and augmented a batch at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from rvbench.core.errors import UserError
from rvbench.core.threat import per_image


@dataclass(frozen=True)
class Split:
    x: Tensor  # NCHW; uint8, or float in [0, 1]
    y: Tensor
    extra: "Split | None" = None  # images from elsewhere, which fill a share of each batch and are never held out

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        x = self.x[rows]
        return x / 255 if x.dtype == torch.uint8 else x.float(), self.y[rows]

    def to(self, device: torch.device) -> "Split":
        return Split(self.x.to(device), self.y.to(device))


def hold_out(images: Split, count: int) -> tuple[Split, Split]:
    """Training and validation images: `count` of the latter, but at most a fifth.

    The choice is the same for every method and seed, so that a detector is calibrated on images that its classifier
    has not seen.
    """
    if len(images) < 10:
        raise UserError(f"Training needs at least 10 images, but the training set has {len(images)}.")
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    count = min(count, len(images) // 5)
    training, validation = order[count:], order[:count]
    return Split(images.x[training], images.y[training]), Split(images.x[validation], images.y[validation])


def mixed(x: Tensor, y: Tensor, extra: Split, share: float) -> tuple[Tensor, Tensor]:
    """The batch with random extra images in place of its last ones."""
    count = min(round(share * len(y)), len(y) - 1)
    more_x, more_y = extra[torch.randint(len(extra), (count,), device=y.device)]
    return torch.cat([x[: len(y) - count], more_x]), torch.cat([y[: len(y) - count], more_y])


def augment(x: Tensor, shift: int, flip: bool) -> Tensor:
    """Move each image by up to `shift` pixels, filling with black, and mirror half of them."""
    count, channels, height, width = x.shape
    if flip:
        x = torch.where(per_image(torch.rand(count, device=x.device) < 0.5), x.flip(3), x)
    if shift:
        top, left = torch.randint(2 * shift + 1, (2, count), device=x.device)
        windows = functional.pad(x, (shift,) * 4).unfold(2, height, 1).unfold(3, width, 1)
        x = windows[torch.arange(count, device=x.device), :, top, left].reshape(count, channels, height, width)
    return x
