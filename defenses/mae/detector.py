"""The transformer that tells clean images from adversarial ones (Sec. 4.2)."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.defenses.mae.guide import Guide
from rvbench.defenses.networks.layers import Standardize, Task
from rvbench.defenses.networks.vit import Block, PatchEmbedding, Patches
from rvbench.defenses.networks.whitening import WhitenedEmbedding

# How the guide's map enters: as the bias of Eq. 5, added to the image's embeddings ("w/o MSA"), or not ("w/o GB").
MapInput = Literal["bias", "sum", "none"]

CLEAN, ADVERSARIAL = 0, 1


class BiasedBlock(Block):
    """Eq. 5: attention with the detection bias B = W_B E'."""

    def __init__(self, width: int, heads: int, mlp_ratio: int, patches: int) -> None:
        super().__init__(width, heads, mlp_ratio)
        self.to_bias = nn.Linear(width, heads * patches)

    def forward(self, tokens: Tensor, bias: Tensor | None = None) -> Tensor:
        """Here `bias` is the map's embeddings E', of shape (B, M, D)."""
        return super().forward(tokens, self.to_bias(bias).unflatten(-1, (self.attention.heads, -1)).transpose(1, 2))


class DetectorNetwork(nn.Module):
    def __init__(
        self,
        task: Task,
        *,
        grid: int,
        width: int,
        depth: int,
        heads: int,
        mlp_ratio: int,
        map_input: MapInput,
        whiten: bool,
    ) -> None:
        super().__init__()
        self.map_input = map_input
        self.normalize = nn.Identity() if whiten else Standardize(task.channels)
        self.patches = Patches(task, grid)
        self.embedding = (WhitenedEmbedding if whiten else PatchEmbedding)(self.patches, width)
        if map_input != "none":
            self.map_embedding = PatchEmbedding(self.patches, width)
        sizes = width, heads, mlp_ratio
        self.blocks = nn.ModuleList(
            BiasedBlock(*sizes, self.patches.count) if map_input == "bias" else Block(*sizes) for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Sequential(nn.Linear(width, 32), nn.GELU(), nn.Linear(32, 2))

    def representation(self, x: Tensor, guide: Guide) -> Tensor:
        tokens, map_tokens = self.embedding(self.patches(self.normalize(x))), None
        if self.map_input != "none":
            maps = guide.guided_backpropagation(x)
            map_tokens = self.map_embedding(self.patches(functional.rms_norm(maps, maps.shape[1:], eps=1e-12)))
        if self.map_input == "sum":
            tokens, map_tokens = tokens + map_tokens - self.map_embedding.positions, None  # positions count once
        for block in self.blocks:
            tokens = block(tokens, map_tokens)
        return self.norm(tokens).mean(1)

    def forward(self, x: Tensor, guide: Guide) -> Tensor:
        """Logits of CLEAN and ADVERSARIAL."""
        return self.head(self.representation(x, guide))


def detection_labels(pairs: int, device: torch.device) -> Tensor:
    """For a batch of clean images followed by their adversarial versions."""
    return torch.arange(2 * pairs, device=device) // pairs
