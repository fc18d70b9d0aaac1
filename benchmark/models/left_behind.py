"""A normaliser that a checkpoint holds beside the network, which would get other inputs than in training."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rvbench.core.errors import UserError
from rvbench.models.builders import argument_value
from rvbench.models.model_files import Unbuilt
from rvbench.models.normalization import Normalize

_MEAN = re.compile(r"(?<![a-z])(means?|mu)(?![a-z])")
_STD = ("std", "stds", "stdev", "stddev", "sds", "sigma")
_OF_OTHER_THINGS = re.compile(r"(?<![a-z])(acc(uracy)?|loss|err(or)?|noise|time|grad|metrics?|optim\w*)(?![a-z])")
_PREPARES = re.compile(r"normali[sz]|preproc|standardi[sz]|(?<![a-z])(?<!running_)mean$")
_LATER_LAYER = re.compile(r"((module|_orig_mod|model|net)\.)*[1-9]\d*\.(module\.)?")  # of a Sequential
_ROUNDING = 0.006  # people type two or three decimals

Pair = tuple[list[float], list[float]]
_NONE: Pair = [0], [1]


def refuse_lost_normalizer(
    path: Path, content: Any, loaded: Mapping[str, Any], normalize: Normalize | None, *, is_given: bool
) -> None:
    """`loaded` is what went into the model, by its names. `normalize` is applied, at the user's word if `is_given`."""
    applied = (normalize.mean.flatten().tolist(), normalize.std.flatten().tolist()) if normalize else _NONE
    if _pairs(loaded) or (is_given and _agree(applied, _NONE)):
        return
    leaves = dict(_leaves(content, (), set()))
    pairs = _pairs({".".join(keys): value for keys, value in leaves.items()})
    own = "If the model normalises its own input, or needs none of this, give --mean 0 --std 1."
    if pairs and not any(_agree(applied, pair) for pair in pairs.values()):
        name, pair = next(iter(pairs.items()))
        mean, std = (",".join(f"{value:.6g}" for value in values) for values in pair)
        raise UserError(
            f"{path} holds a normaliser beside the network ({name}), which would be left out. To apply it, give "
            f"--mean {mean} --std {std}. {own}"
        )
    if not pairs and not is_given and (sign := _other_sign(leaves, loaded)):
        raise UserError(
            f"{path} seems to be of a network behind a normaliser, which would be left out: {sign}. Give its values as "
            f"--mean and --std, or build it into --model. {own}"
        )


def _pairs(leaves: Mapping[str, Any]) -> dict[str, Pair]:
    """Each mean with the std that is named like it, for images in [0, 1]."""
    named, pairs = {name.lower(): value for name, value in leaves.items()}, {}
    for name, value in named.items():
        if not _MEAN.search(name) or _OF_OTHER_THINGS.search(name) or not (mean := _channels(value)):
            continue
        if "mean" not in name and isinstance(value, int | float):  # a setting called mu can be anything
            continue
        for word in _STD:
            if (std := _channels(named.get(_MEAN.sub(word, name)))) and min(std) > 0:
                scale = 255 if max(*mean, *std) > 2 else 1
                pairs[name] = [each / scale for each in mean], [each / scale for each in std]
    return pairs


def _other_sign(leaves: Mapping[tuple[str, ...], Any], loaded: Mapping[str, Any]) -> str | None:
    names, copies = {id(value): name for name, value in loaded.items()}, tuple(f".{name}" for name in loaded)
    for keys, value in leaves.items():
        if not isinstance(value, Tensor):
            continue
        place, name = ".".join(keys), names.get(id(value))
        if name and _LATER_LAYER.fullmatch(keys[-1].removesuffix(name)):
            return f"the name {keys[-1]} shows that other layers came first"
        is_spare = not name and not f".{place}".endswith(copies) and not _OF_OTHER_THINGS.search(place.lower())
        if is_spare and (_PREPARES.search(place.lower()) or (value.ndim >= 3 and _channels(value))):
            return f"it also holds {place}"
    return None


def _leaves(value: Any, keys: tuple[str, ...], seen: set[int]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if _channels(value) or not isinstance(value, Mapping | list | tuple):
        yield keys, value
    elif id(value) not in seen and len(keys) < 12:
        seen.add(id(value))
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, each in (*items, *(value.entries.items() if isinstance(value, Unbuilt) else ())):
            yield from _leaves(each, (*keys, str(key)), seen)


def _channels(value: Any) -> list[float]:
    """Its numbers, if it could hold one for each channel of an image."""
    if isinstance(value, str) and re.fullmatch(r"[\d.,()[\] ]{1,100}", value):  # as in the notes of safetensors
        value = argument_value(value)
    elif isinstance(value, Tensor):
        value = value.flatten().tolist() if value.numel() <= 4 else []
    elif isinstance(value, Unbuilt):
        value = value.numbers() or list(value)
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values if len(values) <= 4 and all(isinstance(each, int | float) for each in values) else []


def _agree(first: Pair, second: Pair) -> bool:
    if len({len(values) for values in (*first, *second)} - {1}) > 1:
        return False
    gaps = (torch.tensor(one) - torch.tensor(other) for one, other in zip(first, second, strict=True))
    return all(gap.abs().max() <= _ROUNDING for gap in gaps)
