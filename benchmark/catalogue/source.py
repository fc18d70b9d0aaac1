"""A user's model as the source of a transfer attack. One that is loaded wrongly makes every other model seem robust."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rvbench.catalogue.setup import Model, Setup, Suited
from rvbench.core.errors import UserError
from rvbench.defaults import RUN_IMAGES
from rvbench.evaluation.prepared import prepare
from rvbench.models.loading import HUBS
from rvbench.models.robustbench_zoo import PREFIX

_OWN_FUNCTION = (
    "--model-arg, --mean and --std reach a source only if it is written like a --model. Any other source must get its "
    "arguments and its normalisation, and weights that ask for either, in its own function."
)


def own_source(setup: Setup, spec: str, weights: Path | None, models: Sequence[Model], norm: str) -> Suited:
    """It is built like the model that is written as it is, with other weights."""
    is_like_a_model = spec in models
    is_published = weights is None and (spec.partition(":")[0] in HUBS or spec.startswith(PREFIX))
    if setup.changes_pixels and not is_like_a_model and not is_published:
        raise UserError(
            f"It is unclear whether --mean and --std also apply to the source {spec}. Let each model's function do its "
            "own normalisation, and leave out both flags."
        )
    is_shared = is_like_a_model and not (is_published and setup.weights)  # published weights have their own settings
    loading = replace(setup, weights=weights) if is_shared else Setup(dataset=setup.dataset, weights=weights)
    try:
        (named,) = loading.own_models([spec], norm)
    except UserError as error:
        message = str(error).replace("--weights", "--source-weights")
        cure = f" {_OWN_FUNCTION}" if not is_shared and ("--model-arg" in message or "--mean" in message) else ""
        raise UserError(f"The source cannot be loaded. {message}{cure}") from None
    try:
        return setup.suited(named, RUN_IMAGES)
    except UserError as error:
        raise UserError(f"{error} This is the source, whose weights are given as --source-weights.") from None


def refuse_guessing(source: Suited) -> None:
    """A model object in a file, or a builder with a seed of its own, does not show in loading that it is untrained."""
    with prepare(source.model, source.conditions) as prepared:
        accuracy = prepared.clean_in_one_draw().accuracy
        if any(finding.code == "near_chance" for finding in prepared.warnings(accuracy)):
            raise UserError(
                f"The source {source.model.name} is right on {accuracy:.1%} of the images, which is no better than "
                "guessing, so its examples would show nothing. Give its trained weights as --source-weights, and check "
                "its normalisation. If both are right, give more images."
            )
