"""What a model tells of itself: the names of its classes, and how photos are scaled for it."""

from collections.abc import Iterator, Sized
from typing import Any

from torch import nn

from rvbench.core.errors import UserError
from rvbench.data.image_files import Preprocessing
from rvbench.models.hubs import hf_preprocessing, timm_class_names, timm_preprocessing
from rvbench.models.named import NamedModel
from rvbench.models.normalization import Normalized
from rvbench.models.zero_shot import TwoTowers


def class_lists(model: nn.Module) -> Iterator[Any]:
    """Those of all its modules. What a user has written comes first, and outer modules before inner ones."""
    found = [getattr(module, "class_names", None) for module in model.modules()]
    for module in model.modules():
        if _is_timm(module):
            found.append(timm_class_names(module))
        elif _is_transformers(module):
            names = getattr(module.config, "id2label", None) or {}
            found.append({number: name for number, name in names.items() if name != f"LABEL_{number}"})
    return (names for names in found if isinstance(names, Sized) and len(names))


def is_from_hub(model: nn.Module) -> bool:
    """Whether it is such a model as a whole. One that only contains it may expect other images."""
    model = model.model if isinstance(model, Normalized) else model
    is_published = _is_timm(model) or _is_transformers(model) or isinstance(model, TwoTowers)
    return is_published or hasattr(model, "robustbench_preprocessing")


def preprocessing_of(named: NamedModel) -> Preprocessing:
    for module in named.model.modules():
        if preprocessing := getattr(module, "robustbench_preprocessing", None):
            return preprocessing
        if _is_timm(module):
            return timm_preprocessing(module)
        if isinstance(module, TwoTowers) or (_is_transformers(module) and module.name_or_path):
            return hf_preprocessing(module)
    raise UserError(
        f"--resize model needs a model of timm or transformers, and {named.name} is neither. Give the size that it "
        "was trained with, like --resize 256:224."
    )


def _is_timm(module: nn.Module) -> bool:
    return "input_size" in (getattr(module, "pretrained_cfg", None) or ())


def _is_transformers(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)
