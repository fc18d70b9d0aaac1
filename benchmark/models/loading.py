"""A user's own model, from what they type after --model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rvbench.core.errors import Finding, UserError
from rvbench.core.seeds import seeded
from rvbench.models.builders import Builder, argument_value
from rvbench.models.checkpoints import read_checkpoint
from rvbench.models.hubs import hf_model, timm_model
from rvbench.models.named import NamedModel
from rvbench.models.names import model_name
from rvbench.models.normalization import normalized, user_normalization
from rvbench.models.programs import load_program
from rvbench.models.sources import Source, import_file, import_named, importing_from, users_code
from rvbench.models.weights import load_strictly

HUBS = {"timm": timm_model, "hf": hf_model}


def load_model(
    spec: str,
    *,
    weights: Path | None = None,
    arguments: Mapping[str, Any] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> NamedModel:
    if not isinstance(spec, str | Path):
        raise UserError(f"model takes text such as FILE.py:NAME. For a {type(spec).__name__}, use rvbench.evaluate.")
    spec, arguments, normalize = str(spec), arguments or {}, user_normalization(mean, std)
    name, (hub, _, hub_name) = model_name(spec, weights, arguments, normalize is not None), spec.partition(":")
    checkpoint = read_checkpoint(weights) if weights else None
    findings: tuple[Finding, ...] = checkpoint.findings if checkpoint else ()
    folder = None
    if hub in HUBS and hub_name:
        if normalize is not None:
            raise UserError(
                f"{spec} brings its own normalisation, which --mean and --std would double. Leave them out."
            )
        values = {key: argument_value(value) for key, value in arguments.items()}
        with users_code(f"Loading {spec}"), seeded("build"):
            model, normalize = HUBS[hub](hub_name, values, weights is None)
    elif spec.lower().endswith(".pt2"):
        if weights or arguments:
            raise UserError(f"{spec} holds a finished model with its weights. Leave out --weights and --model-arg.")
        model = load_program(Path(spec).expanduser())
    else:
        source = _source_of(spec)
        with importing_from(folder := source.folder):
            builder = Builder(spec, source, arguments)
            model = builder.build()
            findings += () if weights else builder.untrained_findings(model)
    if weights and checkpoint:
        with users_code(f"Loading {weights}"):
            load_strictly(model, checkpoint.state, weights)
    return NamedModel(
        name,
        model if normalize is None else normalized(model, normalize),
        checkpoint.accuracy if checkpoint else None,
        folder=folder,
        findings=findings,
    )


def _source_of(spec: str) -> Source:
    place, _, name = spec.rpartition(":")
    if name and place.endswith(".py"):
        return import_file(Path(place).expanduser())
    if name and all(part.isidentifier() for part in place.split(".")):
        return import_named(place)
    if spec.rstrip(":").endswith(".py"):
        cure = f"Add the function or class that makes the model, like {spec.rstrip(':')}:build."
    elif spec.lower().endswith((".pt", ".pth", ".safetensors", ".ckpt", ".bin", ".th", ".tar")):
        cure = "A checkpoint goes after --weights, with --model FILE.py:NAME for its architecture."
    else:
        cure = "Write FILE.py:NAME, package.module:NAME, timm:NAME, hf:NAME or FILE.pt2."
    raise UserError(f"Cannot make a model of {spec!r}. {cure}")
