"""A user's own model, from what they type after --model."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from rvbench.core.errors import UserError
from rvbench.core.model import Ensemble
from rvbench.core.progress import say
from rvbench.core.seeds import seeded
from rvbench.models.builders import Builder, argument_value
from rvbench.models.checkpoints import read_checkpoints
from rvbench.models.hubs import hf_model, timm_model
from rvbench.models.left_behind import refuse_lost_normalizer
from rvbench.models.model_files import refuse_programs
from rvbench.models.named import NamedModel, as_module, copy_for_checkpoint
from rvbench.models.names import model_name
from rvbench.models.normalization import Normalize, normalized, user_normalization
from rvbench.models.series import SUFFIXES
from rvbench.models.sources import Source, import_file, import_named, importing_from, users_code
from rvbench.models.weights import load_strictly
from rvbench.models.zero_shot import TwoTowers

HUBS = {"timm": timm_model, "hf": hf_model}


def load_model(
    spec: Any,
    *,
    weights: Path | None = None,
    arguments: Mapping[str, Any] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> NamedModel:
    """`spec` is text, or a live module or function. A file with the weights of several members gives an ensemble."""
    arguments, normalize = arguments or {}, user_normalization(mean, std)
    checkpoints = read_checkpoints(weights) if weights else []
    load = _load_text if isinstance(spec, str | Path) else _load_live
    members = [load(spec, weights, arguments, normalize) for _ in range(len(checkpoints) or 1)]
    for member, checkpoint in zip(members, checkpoints, strict=False):
        with users_code(f"Loading {weights}"):
            put = member.model.load if isinstance(member.model, TwoTowers) else partial(load_strictly, member.model)
            loaded = put(checkpoint.state, file := weights or Path())
        refuse_lost_normalizer(file, checkpoint.content, loaded, member.normalize, is_given=normalize is not None)
    models = [each.model if each.normalize is None else normalized(each.model, each.normalize) for each in members]
    text = str(spec) if isinstance(spec, str | Path) else getattr(spec, "__name__", type(spec).__name__)
    name, first = model_name(text, weights, arguments, normalize is not None), members[0]
    if len(models) > 1:
        say(f"{weights} holds {len(models)} networks. They form an ensemble that votes by its mean probability.")
        return NamedModel(f"{len(models)} x {name}", Ensemble(models), arguments=arguments, folder=first.folder)
    accuracy = checkpoints[0].accuracy if checkpoints else None
    return NamedModel(name, models[0], accuracy, arguments=arguments, folder=first.folder)


class _Built(NamedTuple):
    model: nn.Module
    normalize: Normalize | None
    folder: Path | None = None


def _load_live(model: Any, weights: Path | None, arguments: Mapping[str, Any], normalize: Normalize | None) -> _Built:
    if arguments:
        raise UserError("--model-arg is for a model that is given as text. This one is built already.")
    if weights and not isinstance(model, nn.Module):
        raise UserError("--weights cannot be loaded into a function. Give the module itself.")
    return _Built(as_module(copy_for_checkpoint(model) if weights else model), normalize)


def _load_text(given: Any, weights: Path | None, arguments: Mapping[str, Any], normalize: Normalize | None) -> _Built:
    hub, _, hub_name = (spec := str(given)).partition(":")
    if hub in HUBS and hub_name:
        if normalize is not None and weights is None:
            raise UserError(
                f"{spec} brings its own normalisation, which --mean and --std would double. Leave them out."
            )
        values = {key: argument_value(value) for key, value in arguments.items()}
        with users_code(f"Loading {spec}"), seeded("build"):
            model, published = HUBS[hub](hub_name, values, weights is None)
        if normalize is not None:  # the user's own weights may have been trained with other values
            normalize.reverse_channels = published.reverse_channels
        return _Built(model, normalize or published)
    refuse_programs(Path(spec))
    source = _source_of_model(spec)
    with importing_from(source.folder):
        builder = Builder(spec, source, arguments)
        model = builder.build(for_checkpoint=weights is not None)
        if not weights:
            builder.refuse_untrained(model)
        return _Built(model, normalize, source.folder)


def source_of(place: str) -> Source:
    """FILE.py, or the name of a module."""
    return import_file(Path(place).expanduser()) if place.endswith(".py") else import_named(place)


def _source_of_model(spec: str) -> Source:
    place, _, name = spec.rpartition(":")
    if name and (place.endswith(".py") or all(part.isidentifier() for part in place.split("."))):
        return source_of(place)
    if spec.rstrip(":").endswith(".py"):
        cure = f"Add the function or class that makes the model, like {spec.rstrip(':')}:build."
    elif spec.lower().endswith(SUFFIXES):
        cure = "A checkpoint goes after --weights, with --model FILE.py:NAME for its architecture."
    else:
        cure = "Write FILE.py:NAME, package.module:NAME, timm:NAME or hf:NAME."
    raise UserError(f"Cannot make a model of {spec!r}. {cure}")
