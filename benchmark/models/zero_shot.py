"""CLIP (Radford et al., 2021) and SigLIP (Zhai et al., 2023) as classifiers of whatever classes are named."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn import functional

from rvbench.core.errors import UserError
from rvbench.core.files import atomic_write, cache_folder
from rvbench.core.fingerprint import tensor_digest
from rvbench.core.precision import true_float32
from rvbench.core.progress import progress_bar, say
from rvbench.models.named import NamedModel, tensors_of
from rvbench.models.normalization import Adapter, Normalized, normalized
from rvbench.models.open_clip_names import from_open_clip
from rvbench.models.weights import load_strictly

FAMILIES = ("clip", "siglip")
DEFAULT_PROMPT = "a photo of a {}."


class TwoTowers(nn.Module):
    """The model as it is published. It classifies only once `prompted` has given it the names of the classes."""

    def __init__(self, whole: Any, tokenizer: Any) -> None:
        super().__init__()
        self.whole, self.tokenizer = whole.eval().requires_grad_(False), tokenizer
        self.name_or_path, self.config = whole.name_or_path, whole.config.vision_config

    def load(self, saved: Mapping[str, Any], path: Path) -> dict[str, Any]:
        """Weights of the whole model, or of its vision tower with or without the projection."""
        if "visual.conv1.weight" in saved:
            raise UserError(
                f"{path} holds a whole model of OpenCLIP. Take its vision tower with --weights {path}:visual."
            )
        saved = from_open_clip(saved) if "conv1.weight" in saved else saved
        saved = {name: value for name, value in saved.items() if not str(name).endswith("position_ids")}
        if any("text_model." in str(name) for name in saved):
            return load_strictly(self.whole, saved, path)
        projects = any("visual_projection." in str(name) for name in saved) and hasattr(self.whole, "visual_projection")
        names = ["vision_model", *["visual_projection"] * projects]
        tower = nn.ModuleDict({name: getattr(self.whole, name) for name in names})
        is_bare = not any("vision_model." in str(name) for name in saved)
        return load_strictly(self.whole.vision_model if is_bare else tower, saved, path)

    def embeddings(self, texts: list[str], device: torch.device) -> Tensor:
        """Of length 1. They are cached, since those of ImageNet's classes take minutes on a CPU."""
        whole, longest = self.whole, self.whole.config.text_config.max_position_embeddings
        is_clip = whole.config.model_type == "clip"  # SigLIP reads its answer at the last place, so it needs them all
        ids = self.tokenizer(texts)["input_ids"]
        for text, tokens in zip(texts, ids, strict=True):
            if len(tokens) > longest:
                raise UserError(f"{text!r} is longer than the model's {longest} tokens. Shorten it or --prompt.")
        length = max(map(len, ids)) if is_clip else longest
        given = self.tokenizer(texts, padding="max_length", max_length=length, return_tensors="pt")
        tower = nn.ModuleList([whole.text_model, whole.text_projection if is_clip else nn.Identity()])
        settings = torch.tensor(list(whole.config.text_config.to_json_string().encode()))
        file = cache_folder() / "prompts" / f"{tensor_digest([settings, *tensors_of(tower), *given.values()])[:24]}"
        with suppress(OSError, SafetensorError):
            return load_file(file)["embeddings"]
        parts = []
        tower.to(device)
        with torch.no_grad(), true_float32(device), progress_bar("prompts", len(texts)) as bar:
            for rows in torch.arange(len(texts)).split(32):
                output = tower[0](**{name: part[rows].to(device) for name, part in given.items()})
                parts.append(functional.normalize(tower[1](output.pooler_output).float()).cpu())
                bar.update(len(rows))
        tower.cpu()
        with suppress(OSError, UserError), atomic_write(file) as cached:  # a read-only cache must not cost the run
            cached.write(save({"embeddings": torch.cat(parts)}))
        return torch.cat(parts)


class ZeroShot(nn.Module):
    """The logits are the model's own: scaled cosines between an image's embedding and those of the classes."""

    classes: Tensor
    bias: Tensor

    def __init__(self, whole: Any, classes: Tensor) -> None:
        super().__init__()
        self.tower, self.projection = whole.vision_model, getattr(whole, "visual_projection", nn.Identity())
        self.register_buffer("classes", classes * whole.logit_scale.float().exp())
        self.register_buffer("bias", getattr(whole, "logit_bias", torch.zeros(1)).detach().float())

    def forward(self, x: Tensor) -> Tensor:
        embedding = self.projection(self.tower(pixel_values=x).pooler_output)
        return functional.normalize(embedding.float()) @ self.classes.float().T + self.bias


class AsPhotos(Adapter):
    """Scales inside the model, so that the radius stays that of the pixels as they were given."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, x: Tensor) -> Tensor:
        scaled = functional.interpolate(x.float(), self.side, mode="bicubic", antialias=True)
        return scaled.clamp(0, 1).to(x.dtype).expand(-1, 3, -1, -1)


def is_zero_shot(model: nn.Module) -> bool:
    return isinstance(model, Normalized) and isinstance(model.model, TwoTowers)


def prompted(
    named: NamedModel, classes: Sequence[str], prompts: Sequence[str], shape: Sequence[int], device: torch.device
) -> NamedModel:
    """A class's embedding is the mean over the prompts."""
    outer: Any = named.model
    towers, side, templates = outer.model, outer.model.config.image_size, prompts or [DEFAULT_PROMPT]
    if not classes:
        raise UserError(f"{named.name} needs the classes' names, but the labels are numbers. Give --classes FILE.")
    if unfit := [template for template in templates if template.count("{}") != 1]:
        raise UserError(f"--prompt needs {{}} once, for the name of a class, as in {DEFAULT_PROMPT!r}: {unfit[0]!r}.")
    if shape[1] != shape[2] or shape[0] not in (1, 3):
        raise UserError(f"{named.name} takes square images, grey or RGB. For image files, give --resize model.")
    texts = [template.replace("{}", name.replace("_", " ")) for name in classes for template in templates]
    first: dict[tuple, int] = {}
    for number, tokens in enumerate(towers.tokenizer(texts[:: len(templates)])["input_ids"]):
        if (other := first.setdefault(tuple(tokens), number)) != number:  # an exact tie would also stall an attack
            raise UserError(
                f"To {named.name}, the classes {other} and {number} are both {classes[number]!r}. Give --classes FILE "
                "with a name of its own for each."
            )
    say(f"{named.name} chooses among {len(classes):,} classes, by prompts such as {texts[0]!r}.")
    means = towers.embeddings(texts, device).unflatten(0, (len(classes), -1)).mean(1)
    model = normalized(ZeroShot(towers.whole, functional.normalize(means)), outer.normalize)
    model = model if tuple(shape) == (3, side, side) else normalized(model, AsPhotos(side))
    asked = "" if not prompts else f' with "{prompts[0]}"' + f" and {len(prompts) - 1} more" * (len(prompts) > 1)
    return replace(named, name=named.name + asked, model=model, scaled_to=(3, side, side))
