"""A ViT to start from: one that timm has published, carried over to small patches, or one that rvbench trained."""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor, nn
from torch.nn import functional

from rvbench.core.errors import UserError
from rvbench.core.keys import digest
from rvbench.defenses.networks.layers import Standardize
from rvbench.defenses.networks.vit import Attention, LearnedEmbedding
from rvbench.defenses.weight_files import read_weights, shipped_file

_FILES = ["config.json", "model.safetensors"]
_HEAD_WIDTH = 64  # the files do not give the number of heads, but timm's plain ViTs all have this

# From the parts of a `Block` to those of timm's.
_PARTS = {"norm": "norm1", "attention.qkv": "attn.qkv", "attention.out": "attn.proj"}
_PARTS |= {"mlp.0": "norm2", "mlp.1": "mlp.fc1", "mlp.3": "mlp.fc2"}


@dataclass(frozen=True)
class TrainedViT:
    source: str
    tensors: dict[str, Tensor]
    hash: str

    def copy_to(self, normalize: Standardize, embedding: nn.Module, blocks: nn.Sequential) -> None:
        """Fill an encoder that reads images through `normalize`. The head is left behind."""
        encoder = nn.ModuleDict({"normalize": normalize, "embedding": embedding, "blocks": blocks})
        tensors = {name: tensor for name, tensor in self.tensors.items() if not name.startswith("head.")}
        shapes = [{name: tensor.shape for name, tensor in each.items()} for each in (tensors, encoder.state_dict())]
        if shapes[0] != shapes[1] or not _has_timms_heads(blocks):
            raise UserError(
                f"{self.source} is not a ViT of this network's sizes, with heads of width {_HEAD_WIDTH}, for images "
                "of this size. Choose weights of the arch timm_tiny or timm_small that fit."
            )
        encoder.load_state_dict(tensors)


@dataclass(frozen=True)
class TimmViT:
    source: str
    tensors: dict[str, Tensor]
    mean: Tensor  # of the normalisation that it expects, (3,)
    std: Tensor
    hash: str

    @torch.no_grad()
    def copy_to(self, normalize: Standardize, embedding: nn.Module, blocks: nn.Sequential) -> None:
        """Fill an encoder that reads images through `normalize`. The head is left behind."""
        *layers, _ = blocks
        names = {f"{i}.{ours}": f"blocks.{i}.{theirs}" for i in range(len(layers)) for ours, theirs in _PARTS.items()}
        names[str(len(layers))] = "norm"
        names = {f"{ours}.{kind}": f"{theirs}.{kind}" for ours, theirs in names.items() for kind in ("weight", "bias")}
        wanted = {names[name]: tensor.shape for name, tensor in blocks.state_dict().items()}
        found = {name: tensor.shape for name, tensor in self.tensors.items() if name.startswith(("blocks.", "norm."))}
        others = {name.partition(".")[0] for name in self.tensors.keys() - found.keys()} - {"head"}
        attention = next(layer for layer in blocks.modules() if isinstance(layer, Attention))
        width = attention.out.in_features
        if (
            not isinstance(embedding, LearnedEmbedding)
            or (wanted, others) != (found, {"cls_token", "patch_embed", "pos_embed"})
            or not _has_timms_heads(blocks)
        ):
            raise UserError(
                f"{self.source} is not a plain ViT of {len(layers)} layers of width {width} with {attention.heads} "
                f"heads of {_HEAD_WIDTH}. Choose other weights, or set the network's sizes to theirs."
            )
        rows = self.tensors["pos_embed"].shape[1]
        if rows != 1 + math.isqrt(rows - 1) ** 2:
            raise UserError(
                f"{self.source} has {rows} position embeddings, which are not one for the class token and a square "
                "grid for the patches. Choose other weights."
            )
        blocks.load_state_dict({ours: self.tensors[theirs] for ours, theirs in names.items()})
        self._copy_projection(normalize, embedding)
        self._copy_positions(embedding)

    def _copy_projection(self, normalize: Standardize, embedding: LearnedEmbedding) -> None:
        """Enlarging a patch and changing its normalisation are linear, so both fold into the projection."""
        kernels, size = self.tensors["patch_embed.proj.weight"], embedding.patches.size
        mean, std = normalize.mean.cpu().flatten(), normalize.std.cpu().flatten()
        if len(mean) not in (1, 3):
            raise UserError(f"{self.source} reads grey or RGB images, not {len(mean)} channels. Use --profile small.")
        enlarged = functional.interpolate(
            torch.eye(size**2).view(1, -1, size, size), kernels.shape[2:], mode="bilinear"
        )
        weight = torch.einsum("dchw,phw->dcp", kernels, enlarged[0]) / self.std[:, None]
        bias = self.tensors["patch_embed.proj.bias"] + weight.sum(2) @ (mean - self.mean)
        weight = (weight * std[:, None]).sum_to_size(len(weight), len(mean), size**2)
        embedding.projection.load_state_dict({"weight": weight.flatten(1) / embedding.gain, "bias": bias})

    def _copy_positions(self, embedding: LearnedEmbedding) -> None:
        positions, grid = self.tensors["pos_embed"][:, 1:], (embedding.patches.rows, embedding.patches.columns)
        square = positions.mT.unflatten(2, (math.isqrt(positions.shape[1]), -1))
        embedding.positions.copy_(functional.interpolate(square, grid, mode="bicubic", antialias=True)[0].flatten(1).T)
        embedding.class_token.copy_(self.tensors["cls_token"][0, 0] + self.tensors["pos_embed"][0, 0])


PretrainedViT = TrainedViT | TimmViT


def _has_timms_heads(blocks: nn.Module) -> bool:
    layers = (layer for layer in blocks.modules() if isinstance(layer, Attention))
    return all(layer.heads * _HEAD_WIDTH == layer.out.in_features for layer in layers)


def read_vit(source: str) -> PretrainedViT:
    """From a weight file of rvbench or the name of a shipped one, from a folder, or else from the Hugging Face hub."""
    folder = Path(source).expanduser()
    if folder.suffix == ".safetensors":
        tensors, description = read_weights(folder if folder.exists() or folder.parent.name else shipped_file(source))
        return TrainedViT(source, tensors, description["sha256"][:16])
    try:
        config, weights = (((folder if folder.exists() else _download(source)) / name).read_bytes() for name in _FILES)
        mean, std = (json.loads(config)["pretrained_cfg"][name] for name in ("mean", "std"))
        tensors = {name: tensor.float() for name, tensor in load(weights).items()}
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise UserError(
            f"Cannot read the pretrained ViT {source} ({reason}). Give --set pretrained= the name of one of timm's on "
            f"the Hugging Face hub, or a folder with its {' and '.join(_FILES)}."
        ) from None
    hashed = digest(hashlib.sha256(weights).hexdigest(), mean, std)[:16]
    return TimmViT(source, tensors, torch.tensor(mean), torch.tensor(std), hashed)


@cache
def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ModuleNotFoundError:
        raise UserError(
            f"There is no folder {name}, and the hub needs huggingface_hub. Install the extra rvbench[timm]."
        ) from None
    return [Path(hf_hub_download(name, file)) for file in _FILES][-1].parent
