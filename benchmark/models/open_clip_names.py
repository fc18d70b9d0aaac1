"""A ViT of OpenCLIP or OpenAI's CLIP, the form in which robust encoders are published, under transformers' names."""

from collections.abc import Mapping
from typing import Any

_RENAMED = {
    "conv1.": "embeddings.patch_embedding.",
    "class_embedding": "embeddings.class_embedding",
    "positional_embedding": "embeddings.position_embedding.weight",
    "ln_pre.": "pre_layrnorm.",  # as transformers spells it
    "ln_post.": "post_layernorm.",
    "transformer.resblocks.": "encoder.layers.",
    ".attn.": ".self_attn.",
    ".ln_": ".layer_norm",
    ".c_fc.": ".fc1.",
    ".c_proj.": ".fc2.",
}


def from_open_clip(saved: Mapping[str, Any]) -> dict[str, Any]:
    state = {}
    for name, value in saved.items():
        for old, new in _RENAMED.items():
            name = name.replace(old, new)
        if name == "proj":
            state["visual_projection.weight"] = value.T
        elif "in_proj_" in name:
            parts = zip("qkv", value.chunk(3), strict=True)
            state |= {f"vision_model.{name.replace('in_proj_', f'{role}_proj.')}": part for role, part in parts}
        else:
            state[f"vision_model.{name}"] = value
    return state
