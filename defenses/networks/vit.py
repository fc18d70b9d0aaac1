"""Vision transformers (Dosovitskiy et al., 2021)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.core.errors import UserError
from rvbench.core.linear import Linear
from rvbench.defenses.networks.layers import Network, Standardize, Task


class Patches(nn.Module):
    """Cuts images into at most `grid` x `grid` square patches, padding with zeros where they do not divide."""

    def __init__(self, task: Task, grid: int) -> None:
        super().__init__()
        self.size = math.ceil(max(task.height, task.width) / grid)
        self.rows, self.columns = math.ceil(task.height / self.size), math.ceil(task.width / self.size)
        self.padding = (0, self.columns * self.size - task.width, 0, self.rows * self.size - task.height)
        self.count, self.pixels = self.rows * self.columns, task.channels * self.size**2

    def forward(self, x: Tensor) -> Tensor:
        """Shape (B, count, pixels)."""
        x = functional.pad(x, self.padding) if any(self.padding) else x
        x = x.reshape(len(x), -1, self.rows, self.size, self.columns, self.size)
        return x.permute(0, 2, 4, 1, 3, 5).reshape(len(x), self.count, self.pixels)

    def positions(self, width: int) -> Tensor:
        """Sine and cosine embeddings of each patch's row and column: (count, width)."""
        frequencies = 100.0 ** -torch.linspace(0, 1, math.ceil(width / 4))
        numbers = torch.arange(self.count)
        places = torch.stack([numbers // self.columns, numbers % self.columns], 1)
        angles = (places[:, :, None] * frequencies).flatten(1)
        return torch.cat([angles.sin(), angles.cos()], 1)[:, :width]


class PatchEmbedding(nn.Module):
    positions: Tensor

    def __init__(self, patches: Patches, width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(patches.pixels, width)
        self.register_buffer("positions", patches.positions(width), persistent=False)

    def forward(self, patches: Tensor) -> Tensor:
        return self.projection(patches) + self.positions


class LearnedEmbedding(nn.Module):
    """With learnt positions and a class token, without which a pretrained ViT loses most of its accuracy."""

    def __init__(self, patches: Patches, width: int) -> None:
        super().__init__()
        self.patches, self.projection = patches, nn.Linear(patches.pixels, width)
        self.positions = nn.Parameter(patches.positions(width))
        self.class_token = nn.Parameter(0.02 * torch.randn(width))
        # Kernels of 16 x 16 pixels grow as they are folded to small patches, and Adam would then hardly move them.
        self.gain = 16 / patches.size

    def forward(self, patches: Tensor) -> Tensor:
        return self.projection(self.gain * patches) + self.positions

    def with_class_token(self, tokens: Tensor) -> Tensor:
        return torch.cat([self.class_token.expand(len(tokens), 1, -1), tokens], 1)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise UserError(f"A width of {width} cannot be split among {heads} heads. Change one of the two.")
        self.heads = heads
        self.qkv = Linear(width, 3 * width)
        self.out = Linear(width, width)

    def forward(self, tokens: Tensor, bias: Tensor | None = None, first: int | None = None) -> Tensor:
        """softmax((Q K' + bias) / sqrt(d)) V, with `bias` of shape (B, heads, M, M), for all or the `first` tokens."""
        q, k, v = self.qkv(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q = q[:, :, :first]
        scaled_bias = None if bias is None else bias / math.sqrt(q.shape[-1])
        if q.is_cpu and q.dtype == torch.bfloat16:  # where torch's fused kernel is several times slower
            scores = q / math.sqrt(q.shape[-1]) @ k.mT
            mixed = (scores if scaled_bias is None else scores + scaled_bias).softmax(-1) @ v
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, scaled_bias)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, mlp_ratio: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        hidden = mlp_ratio * width
        self.mlp = nn.Sequential(nn.LayerNorm(width), Linear(width, hidden), nn.GELU(), Linear(hidden, width))

    def forward(self, tokens: Tensor, bias: Tensor | None = None) -> Tensor:
        tokens = tokens + self.attention(self.norm(tokens), bias)
        return tokens + self.mlp(tokens)

    def first_token(self, tokens: Tensor) -> Tensor:
        token = tokens[:, 0] + self.attention(self.norm(tokens), first=1)[:, 0]
        return token + self.mlp(token)


def transformer(width: int, depth: int, heads: int, mlp_ratio: int) -> nn.Sequential:
    return nn.Sequential(*(Block(width, heads, mlp_ratio) for _ in range(depth)), nn.LayerNorm(width))


class ViT(Network):
    """With fixed position embeddings and mean pooling."""

    embedding_type: type[PatchEmbedding | LearnedEmbedding] = PatchEmbedding

    def __init__(self, task: Task, grid: int, width: int, depth: int, heads: int, mlp_ratio: int = 4) -> None:
        super().__init__()
        self.width = width
        self.normalize = Standardize(task.channels)
        self.patches = Patches(task, grid)
        self.embedding = self.embedding_type(self.patches, width)
        self.blocks = transformer(width, depth, heads, mlp_ratio)
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, task.classes))

    def layer_outputs(self, x: Tensor) -> list[Tensor]:
        outputs = [self._tokens(x)]
        for block in self.blocks[:-1]:
            outputs.append(block(outputs[-1]))
        return outputs

    def features(self, x: Tensor) -> Tensor:
        return self.blocks(self._tokens(x)).mean(1)

    def _tokens(self, x: Tensor) -> Tensor:
        return self.embedding(self.patches(self.normalize(x)))


class ClassTokenViT(ViT):
    """The form that can start from timm's weights."""

    embedding_type = LearnedEmbedding
    embedding: LearnedEmbedding

    def features(self, x: Tensor, visible: Tensor | None = None) -> Tensor:
        """From all patches, or from those whose indices are `visible`."""
        *_, last, norm = self.blocks
        assert isinstance(last, Block)
        # Nothing reads the patches after the last block, so that block computes the class token alone.
        return norm(last.first_token(self.blocks[:-2](self._tokens(x, visible))))

    def _tokens(self, x: Tensor, visible: Tensor | None = None) -> Tensor:
        tokens = super()._tokens(x)
        seen = tokens if visible is None else tokens.take_along_dim(visible[..., None], 1)
        return self.embedding.with_class_token(seen)
