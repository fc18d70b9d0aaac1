"""A patch embedding that can learn the faint directions in which perturbations show."""

import torch
from torch import Tensor
from torch.nn import functional

from rvbench.defenses.networks.vit import PatchEmbedding, Patches

# Added to each variance. Rounding pixels to 8 bits alone gives 1.3e-6, so nothing fainter belongs to the images.
_FLOOR = 1e-6


class WhitenedEmbedding(PatchEmbedding):
    """Its weights are learnt on ZCA-whitened patches. The fixed matrix folds into them, so the layer stays linear."""

    mean: Tensor
    whitening: Tensor

    def __init__(self, patches: Patches, width: int) -> None:
        super().__init__(patches, width)
        self.patches = patches
        self.register_buffer("mean", torch.zeros(patches.pixels))
        self.register_buffer("whitening", torch.eye(patches.pixels))

    def fit(self, images: Tensor) -> None:
        patches = self.patches(images).flatten(0, 1).cpu().double()
        variances, axes = torch.linalg.eigh(torch.atleast_2d(patches.T.cov()))
        self.mean.copy_(patches.mean(0).float())
        self.whitening.copy_((axes * (variances + _FLOOR).rsqrt() @ axes.T).float())

    def forward(self, patches: Tensor) -> Tensor:
        # The rounding of bfloat16 is as large as the signal that whitening brings out.
        with torch.autocast(patches.device.type, enabled=False):
            folded = self.projection.weight @ self.whitening
            return functional.linear(patches - self.mean, folded, self.projection.bias) + self.positions
