"""Image classifiers of timm and transformers, each behind the normalisation that it was trained with."""

import importlib
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import torch
from PIL import Image
from torch import nn

from rvbench.core.errors import UserError
from rvbench.models.normalization import Normalize


def timm_model(name: str, arguments: Mapping[str, Any], pretrained: bool) -> tuple[nn.Module, Normalize]:
    timm = _extra("timm", "timm")
    if "pretrained" in arguments:
        raise UserError("A timm model is pretrained unless --weights is given. Leave out --model-arg pretrained.")
    if "/" in name and ":" not in name:
        name = f"hf-hub:{name}"
    if ":" not in name and not timm.is_model(name):
        near = get_close_matches(name.partition(".")[0], timm.list_models(), n=3)
        hint = f"Did you mean {' or '.join(near)}?" if near else "timm.list_models() has the names."
        raise UserError(f"timm has no model {name!r}. {hint}")
    model = timm.create_model(name, pretrained=pretrained, **arguments)
    config = model.pretrained_cfg
    if not model.num_classes or (
        pretrained and "num_classes" in arguments and model.num_classes != config["num_classes"]
    ):
        raise _no_head(f"timm:{name}")
    if arguments.get("in_chans", len(config["mean"])) != len(config["mean"]):
        raise UserError(
            f"timm:{name} has no normalisation for in_chans={arguments['in_chans']}. Build it in a function of "
            "your own, and give --mean and --std."
        )
    return model, Normalize(config["mean"], config["std"])


def hf_model(name: str, arguments: Mapping[str, Any], pretrained: bool) -> tuple[nn.Module, Normalize]:
    transformers = _extra("transformers", "hf")
    safely = {"trust_remote_code": False}
    config, unused = transformers.AutoConfig.from_pretrained(name, return_unused_kwargs=True, **safely, **arguments)
    if unknown := [key for key in arguments if key in unused]:
        raise UserError(f"The configuration of hf:{name} has no {unknown[0]}. Correct --model-arg.")
    classifiers = transformers.AutoModelForImageClassification
    if pretrained:
        model, report = classifiers.from_pretrained(
            name, config=config, output_loading_info=True, weights_only=True, **safely
        )
        if report["missing_keys"] or report["mismatched_keys"]:
            raise _no_head(f"hf:{name}")
    else:
        model = classifiers.from_config(config, **safely)
    processor = transformers.AutoImageProcessor.from_pretrained(name, **safely)
    return model, _measured_normalization(processor, name, grey=getattr(config, "num_channels", 3) == 1)


def _measured_normalization(processor: Any, name: str, grey: bool) -> Normalize:
    """From what the processor makes of plain colours, because its settings mean different things in each family."""

    def processed(colour: tuple[int, int, int]) -> torch.Tensor:
        picture = Image.new("L", (64, 64), colour[0]) if grey else Image.new("RGB", (64, 64), colour)
        pixels = processor(images=picture, return_tensors="pt")["pixel_values"][0]
        return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2].double()

    black, white, colour = processed((0, 0, 0)), processed((255, 255, 255)), (200, 100, 30)
    mean, std = (-black / (white - black)).tolist(), (1 / (white - black)).tolist()
    x = torch.tensor(colour[: len(mean)]).view(1, -1, 1, 1) / 255
    for normalize in (Normalize(mean, std), Normalize(mean, std, reverse_channels=True)):
        if ((normalize(x).flatten() - processed(colour)).abs() < 1e-3 * (white - black).abs()).all():
            return normalize
    raise UserError(f"hf:{name} does more to its pixels than normalise them. Wrap it in a function of your own.")


def _no_head(spec: str) -> UserError:
    return UserError(
        f"{spec} has no trained classifier head for these classes. Choose another model, or give --weights."
    )


def _extra(package: str, extra: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError:
        raise UserError(f"{extra}: models need the package {package}. Install the extra rvbench[{extra}].") from None
