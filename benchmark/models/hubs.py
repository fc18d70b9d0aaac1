"""Image classifiers of timm and transformers, each behind the normalisation that it was trained with."""

import importlib
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from difflib import get_close_matches
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image
from torch import nn

from rvbench.core.errors import UserError
from rvbench.data.download import may_download, not_downloaded
from rvbench.data.image_files import Preprocessing
from rvbench.models.normalization import Normalize
from rvbench.models.zero_shot import FAMILIES, TwoTowers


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
    with hub_access(f"timm:{name}"):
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
    if size := arguments.get("img_size"):  # timm leaves the published size in the configuration
        model.pretrained_cfg = config | {"input_size": (len(config["mean"]), *timm.layers.to_2tuple(size))}
    return model, Normalize(config["mean"], config["std"])


def hf_model(name: str, arguments: Mapping[str, Any], pretrained: bool) -> tuple[nn.Module, Normalize]:
    transformers = _extra("transformers", "hf")
    with hub_access(f"hf:{name}"):
        return _hf_model(transformers, name, arguments, pretrained)


def _hf_model(
    transformers: Any, name: str, arguments: Mapping[str, Any], pretrained: bool
) -> tuple[nn.Module, Normalize]:
    safely = {"trust_remote_code": False}
    # Otherwise it takes the checkpoint's type. Half precision rounds the pixels, and so moves points out of the ball.
    settings = {"dtype": "float32", **arguments}
    config, unused = transformers.AutoConfig.from_pretrained(name, return_unused_kwargs=True, **safely, **settings)
    if unknown := [key for key in arguments if key in unused]:
        raise UserError(f"The configuration of hf:{name} has no {unknown[0]}. Correct --model-arg.")
    classifiers = transformers.AutoModelForImageClassification
    has_head = "num_labels" in arguments or any("Classification" in kind for kind in config.architectures or ())
    is_two_towers = config.model_type in FAMILIES and not has_head
    if is_two_towers:  # the text tower is the published one even beside --weights
        classifiers = transformers.AutoModel
    if pretrained or is_two_towers:
        model, report = classifiers.from_pretrained(
            name, config=config, output_loading_info=True, weights_only=True, **safely
        )
        if report["missing_keys"] or report["mismatched_keys"]:
            raise _no_head(f"hf:{name}")
    else:
        model = classifiers.from_config(config, **safely)
    if is_two_towers:
        model = TwoTowers(model, transformers.AutoTokenizer.from_pretrained(name, **safely))
    processor = transformers.AutoImageProcessor.from_pretrained(name, **safely)
    return model, _measured_normalization(processor, name, grey=getattr(config, "num_channels", 3) == 1)


def timm_class_names(model: Any) -> Any:
    """As timm's own scripts find them: from the configuration, or else as the ImageNet with that many classes."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if names := model.pretrained_cfg.get("label_names"):
        return names
    if not (subset := infer_imagenet_subset(model)):
        return None
    info = ImageNetInfo(subset)
    return list(zip(info.label_names(), info.label_descriptions(), strict=True))


def timm_preprocessing(model: Any) -> Preprocessing:
    from timm.data import create_transform, resolve_model_data_config

    config = resolve_model_data_config(model)
    # A model that was built elsewhere may have another size than the published one. Its patches then show it.
    built_for = getattr(getattr(model, "patch_embed", None), "img_size", None)
    if built_for and model.pretrained_cfg.get("fixed_input_size"):
        config["input_size"] = (config["input_size"][0], *built_for)
    return pillow_steps(create_transform(**config, normalize=False), config["input_size"][0])


def pillow_steps(transform: Any, channels: int = 3) -> Preprocessing:
    """A torchvision Compose without its last step, which makes a tensor."""
    steps = type(transform)(transform.transforms[:-1])
    return Preprocessing(repr(steps), steps, channels)


def hf_preprocessing(model: Any) -> Preprocessing:
    name, grey = model.name_or_path, getattr(model.config, "num_channels", 3) == 1
    try:
        with hub_access(f"hf:{name}"):
            processor = _extra("transformers", "hf").AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except OSError:
        raise UserError(f"Found no image processor for {name}. Give a size, like --resize 256:224.") from None
    transform = partial(_before_normalization, processor, _measured_normalization(processor, name, grey))
    return Preprocessing(processor.to_json_string(), transform, 1 if grey else 3)


def _before_normalization(processor: Any, normalize: Normalize, picture: Image.Image) -> Image.Image:
    """The processor's result with its normalisation undone, because not every family can switch that off."""
    x = processor(images=picture, return_tensors="pt")["pixel_values"][0] * normalize.std + normalize.mean
    x = x.flip(0) if normalize.reverse_channels else x
    return Image.fromarray((x * 255).round().clamp(0, 255).byte().permute(1, 2, 0).squeeze(2).numpy())


@contextmanager
def hub_access(spec: str) -> Iterator[None]:
    """Where nothing may be downloaded, the clients of the Hugging Face hub and of torch's read only their caches."""
    if may_download.get():
        yield
        return
    with (
        patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        patch("torch.hub.urlopen", side_effect=not_downloaded(spec)),  # it has no offline mode
        redirect_stdout(io.StringIO()),  # where torch announces a download before it starts one
    ):
        try:
            yield
        except OSError:
            raise not_downloaded(spec) from None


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
