"""The one way from options to models with their images."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rvbench.attacks.queries import DecisionAttack
from rvbench.catalogue.inputs import Inputs
from rvbench.catalogue.methods import defense_in_file, named_defense, recipe_for
from rvbench.catalogue.setup import Setup
from rvbench.core.errors import UserError
from rvbench.core.method import Method
from rvbench.data import Dataset
from rvbench.data.imagenet import readable
from rvbench.defaults import DEFAULT_DATASET, RUN_IMAGES
from rvbench.evaluation.engine.models import Model, Subject, Weights
from rvbench.evaluation.prepared import Conditions
from rvbench.models.loading import load_model
from rvbench.models.named import NamedModel, as_module, tensors_of
from rvbench.models.names import with_unique_names
from rvbench.models.normalization import normalized, user_normalization
from rvbench.models.robustbench_zoo import PREFIX, load_robustbench
from rvbench.models.zero_shot import is_zero_shot
from rvbench.options import Options

Counts = Mapping[str, int] | None  # of test images by profile, where --n is not given; None for all


def subjects_of(setup: Setup, counts: Counts = RUN_IMAGES, tested_on: Any = None) -> list[Subject]:
    """The user's models, and then the defenses. They are `tested_on` those images, if any, in place of the dataset."""
    if not setup.defenses and not setup.models:
        raise UserError(
            "Nothing to evaluate. Give --defense NAME (see `rvbench list defenses`) or --model FILE.py:NAME."
        )
    setup.methods, setup.defense_weights  # noqa: B018 (refuses a mistake before any file is read)
    inputs, models = setup.inputs, own_models(setup)
    if inputs.prompts and not any(is_zero_shot(named.model) for named in models):
        raise UserError("--prompt is for a CLIP or SigLIP model, given as --model hf:NAME. Leave it out.")
    if tested_on is not None:  # a checkpoint's accuracy is that of other images
        inputs = replace(inputs, source=tested_on, _opened={})
        models = [replace(named, recorded_accuracy=None) for named in models]
    own = [suited(setup, named, counts, inputs) for named in models]
    if not setup.defenses:
        return own
    # Other images may be versions of any in the dataset, so no part of it can be set aside for training.
    trained_on, tested = (setup.data, setup.data) if tested_on is None else (setup.whole_data, inputs.dataset())
    conditions = setup.conditions(counts, tested)
    return [*own, *(Subject(model, conditions, _class_names(tested)) for model in defense_models(setup, trained_on))]


def suited(setup: Setup, named: NamedModel, counts: Counts, inputs: Inputs) -> Subject:
    """A user's model may have its own preprocessing and order of classes. It shares the defenses' held-out images."""
    labels_suffice = {isinstance(each.attack, DecisionAttack) for each in setup.methods.attacks} == {True}
    reader = replace(inputs, labels_suffice=labels_suffice)
    named, data = reader.suited_to(named, setup.device, setup.options["batch_size"])
    if inputs.source is setup.inputs.source and setup.methods.defenses and setup.data is not setup.whole_data:
        data = setup.data if data is setup.whole_data else data.with_training_set()
    return Subject(Model.of(named), setup.conditions(counts, data), _class_names(data))


def own_models(setup: Setup) -> list[NamedModel]:
    """One for each --model or, where a single one has several weight files, for each file."""
    specs = setup.models
    files: list[Path | None] = [*setup.weight_files] if specs and setup.weight_files else [None] * len(specs)
    specs = specs * len(files) if len(specs) == 1 else specs
    if len(files) != len(specs):
        raise UserError(f"There are {len(specs)} models but {len(files)} weight files. Give one for each.")
    return with_unique_names([loaded(setup, spec, file) for spec, file in zip(specs, files, strict=True)])


def defense_models(setup: Setup, data: Dataset | None = None) -> list[Model]:
    return [defense_model(setup, name, setup.defense_weights, data) for name in setup.defenses]


def defense_model(setup: Setup, name: str, file: Path | None, data: Dataset | None = None) -> Model:
    """From the file if there is one; otherwise shipped, cached or newly trained."""
    settings, dataset = setup.methods.defenses[name], data or setup.data
    named = partial(named_defense, dataset=dataset, profile=setup.profile)

    def find() -> NamedModel | Weights:
        if file:
            return named(defense_in_file(name, settings, file))
        return setup.weights(recipe_for(name, dataset, setup.profile, settings), named)

    return Model(name, find)


def one_subject(options: Options) -> tuple[Setup, Subject]:
    """For a function that takes one model, in any of the ways that `evaluate` and `run` do."""
    if options["data"] is not None:
        if options["dataset"] is not DEFAULT_DATASET:
            raise UserError("The images are given twice. Leave out `data` or `dataset`.")
        options = options | {"dataset": options["data"]}
    model, defense = options["model"], options["defense"]
    is_to_load = isinstance(model, str | os.PathLike) or options["weights"] or options["model_args"]
    if isinstance(model, Method) and defense is None:
        options = options | {"model": None, "defense": model}
    elif defense is None and model is not None and not is_to_load:
        return borrowed_subject(options)
    subject, *others = subjects_of(setup := Setup(**options))
    if others:
        raise UserError("This function takes one model. Call it once for each.")
    return setup, subject


def borrowed_subject(options: Options) -> tuple[Setup, Subject]:
    """A model in memory, on its own device and on the whole dataset unless the options say otherwise."""
    module = as_module(options["model"])
    home = next((tensor.device for tensor in tensors_of(module)), "cpu")
    setup = Setup(**options | {"device": options["device"] or home})
    if normalize := user_normalization(setup.mean, setup.std):
        module = normalized(module, normalize.to(home))
    named = NamedModel(type(options["model"]).__name__, module)
    return setup, suited(setup, named, None, replace(setup.inputs, n=options["n"]))


def shared_conditions(subjects: Sequence[Subject]) -> Conditions:
    """For models that are scored on each other's adversarial examples."""
    if len(subjects) > 1 and len({each.conditions.images.digest for each in subjects}) > 1:
        raise UserError(
            "These models need the same images, but they scale them or number their classes differently. Give one "
            "size for all, like --resize 256:224. Their outputs must be in one order, which --classes FILE can state."
        )
    return subjects[0].conditions


def loaded(setup: Setup, spec: Any, file: Path | None) -> NamedModel:
    arguments = setup.options["model_args"]
    if not (isinstance(spec, str) and spec.startswith(PREFIX)):
        return load_model(spec, weights=file, arguments=arguments, mean=setup.mean, std=setup.std)
    if file or setup.mean is not None or setup.std is not None:
        raise UserError(f"{spec} has its own weights and normalisation. Leave out --weights, --mean and --std.")
    return load_robustbench(spec.removeprefix(PREFIX), arguments, setup.dataset_text, setup.threats[0].norm)


def _class_names(data: Dataset) -> list[str]:
    return list(map(readable, data.class_names))
