"""The models of a call with their images, whether they were named or handed over in memory."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rvbench.catalogue.methods import configure, pending_defense
from rvbench.catalogue.setup import Given, Methods, Models, Setup, as_list, channel_values, name_list, one_command
from rvbench.core.devices import pick_device
from rvbench.core.errors import UserError
from rvbench.core.method import Method
from rvbench.core.progress import say
from rvbench.defaults import RUN_IMAGES
from rvbench.evaluation.measures import Subject
from rvbench.evaluation.prepared import Conditions
from rvbench.models.named import NamedModel, as_module, tensors_of
from rvbench.models.normalization import normalized, user_normalization


def named_subjects(
    setup: Setup,
    defense: Methods | None,
    model: Models | None,
    norm: str = "linf",
    *,
    source: Any = None,
    default_n: Mapping[str, int] = RUN_IMAGES,
) -> list[Subject]:
    """The users' models, and then the defenses. With a `source`, they are tested on it instead of the dataset."""
    given, specs = name_list(defense), as_list(model)
    if not given and not specs:
        raise UserError("Nothing to evaluate. Give --defense NAME (see `rvbench list defenses`) or --model SPEC.")
    settings, _ = configure(given, [], setup.profile, setup.settings)
    weights, tested = setup.defense_weights(given, specs), setup if source is None else replace(setup)
    if source is not None:
        tested.inputs = replace(setup.inputs, source=source, _opened={})
    with one_command():
        if given and source is None:
            setup.hold_out(weights)
        models = setup.own_models(specs, norm)
        if source is not None:  # a checkpoint's accuracy is that of other images
            models = [replace(named, recorded_accuracy=None) for named in models]
        own = [tested.suited(named, default_n) for named in models]
        subjects: list[Subject] = [(each.model, each.conditions) for each in own]
        for name, values in settings.items():
            device, train = setup.torch_device, not setup.no_train
            named = pending_defense(name, setup.data, setup.profile, values, device, train=train, weights=weights)
            subjects.append((named, tested.conditions(default_n)))
    return subjects


def one_subject(
    model: Any, data: Any, defense: Given | None, norm: str, options: Mapping[str, Any]
) -> tuple[Setup, Subject]:
    """For a call that takes one model, in any of the ways that `evaluate` and `run` do."""
    if data is not None and "dataset" in options:
        raise UserError("The images are given twice. Leave out `data` or `dataset`.")
    options = {**options} if data is None else {**options, "dataset": data}
    if isinstance(model, Method) and defense is None:
        model, defense = None, model
    is_to_load = isinstance(model, str | os.PathLike) or options.get("weights") or options.get("model_args")
    if defense is None and model is not None and not is_to_load:
        return given_subject(model, **options)
    subjects = named_subjects(setup := Setup(**options), defense, model, norm)
    if len(subjects) > 1:
        raise UserError("This function takes one model. Call it once for each.")
    return setup, subjects[0]


def given_subject(model: Any, **options: Any) -> tuple[Setup, tuple[NamedModel, Conditions]]:
    """A model in memory, on its own device and on the whole dataset unless the options say otherwise."""
    module = as_module(model)
    home = next((tensor.device for tensor in tensors_of(module)), "cpu")
    setup = Setup(**{**options, "device": pick_device(options.get("device") or home)})
    if normalize := user_normalization(channel_values("--mean", setup.mean), channel_values("--std", setup.std)):
        module = normalized(module, normalize.to(home))
    inputs = replace(setup.inputs, n=setup.n)
    named, dataset = inputs.suited_to(NamedModel(type(model).__name__, module), setup.torch_device, setup.batch_size)
    say(dataset.summary())
    conditions = Conditions(
        images=dataset.test.first(len(dataset.test) if setup.n is None else setup.n),
        dataset=dataset.name,
        profile=setup.profile,
        seed=setup.seed,
        device=setup.torch_device,
        named_classes=dataset.named_classes,
        batch_size=setup.batch_size,
    )
    return setup, (named, conditions)
