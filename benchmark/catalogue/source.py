"""The model on which --source crafts examples. One that is loaded wrongly makes every other model seem robust."""

from collections.abc import Sequence
from pathlib import Path

from rvbench.catalogue.setup import Setup
from rvbench.catalogue.subjects import defense_model, own_models, shared_conditions, suited
from rvbench.core.errors import UserError
from rvbench.defaults import RUN_IMAGES
from rvbench.evaluation.engine.models import Subject
from rvbench.evaluation.prepared import Conditions, prepare
from rvbench.models.loading import HUBS
from rvbench.models.named import NamedModel
from rvbench.models.normalization import user_normalization
from rvbench.models.robustbench_zoo import PREFIX
from rvbench.options import Options

_OWN_FUNCTION = (
    "--model-arg, --mean and --std reach a source only if it is written like a --model. Any other source must get its "
    "arguments and its normalisation, and weights that ask for either, in its own function."
)


def source_for(setup: Setup, scored: Sequence[Subject]) -> Subject | None:
    spec, given = setup.options["source"], setup.options["source_weights"]
    weights = Path(given).expanduser() if given else None
    if not spec:
        if weights:
            raise UserError("--source-weights is for --source. Give that too, or leave it out.")
        return None
    if setup.source_defense:
        source = Subject(defense_model(setup, spec, weights), setup.conditions(RUN_IMAGES))
    else:
        source = _own_source(setup, spec, weights)
    conditions = shared_conditions([source, *scored])
    if not setup.source_defense:
        _refuse_guessing(source.model.named, conditions)
    return source


def _own_source(setup: Setup, spec: str, weights: Path | None) -> Subject:
    """It is built like the model that is written as it is, with other weights."""
    is_like_a_model, normalize = spec in setup.models, user_normalization(setup.mean, setup.std)
    changes_pixels = normalize is not None and bool(normalize.mean.any() or (normalize.std != 1).any())
    is_published = weights is None and (spec.partition(":")[0] in HUBS or spec.startswith(PREFIX))
    if changes_pixels and not is_like_a_model and not is_published:
        raise UserError(
            f"It is unclear whether --mean and --std also apply to the source {spec}. Let each model's function do its "
            "own normalisation, and leave out both flags."
        )
    is_shared = is_like_a_model and not (is_published and setup.weight_files)  # those have their own settings
    unshared: Options = {} if is_shared else {"model_args": {}, "mean": None, "std": None}
    try:
        named, *others = own_models(Setup(**setup.options | unshared | {"model": spec, "weights": weights}))
        if others:
            raise UserError(f"{weights} has several checkpoints. Give --weights one of them.")
    except UserError as error:
        message = str(error).replace("--weights", "--source-weights")
        cure = f" {_OWN_FUNCTION}" if not is_shared and ("--model-arg" in message or "--mean" in message) else ""
        raise UserError(f"The source cannot be loaded. {message}{cure}") from None
    try:
        return suited(setup, named, RUN_IMAGES, setup.inputs)
    except UserError as error:
        raise UserError(f"{error} This is the source, whose weights are given as --source-weights.") from None


def _refuse_guessing(source: NamedModel, conditions: Conditions) -> None:
    """A model object in a file, or a builder with a seed of its own, does not show in loading that it is untrained."""
    with prepare(source, conditions) as prepared:
        accuracy = prepared.clean_in_one_draw().accuracy
        if any(finding.code == "near_chance" for finding in prepared.warnings(accuracy)):
            raise UserError(
                f"The source {source.name} is right on {accuracy:.1%} of the images, which is no better than "
                "guessing, so its examples would show nothing. Give its trained weights as --source-weights, and check "
                "its normalisation. If both are right, give more images."
            )
