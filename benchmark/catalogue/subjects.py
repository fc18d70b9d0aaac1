"""The models of a call with their images, whether they were named or handed over in memory."""

from dataclasses import replace
from typing import Any

from rvbench.catalogue.inputs import Inputs
from rvbench.catalogue.methods import configure, pending_defense
from rvbench.catalogue.setup import Names, Setup, as_list, channel_values, name_list, one_command
from rvbench.core.devices import pick_device
from rvbench.core.errors import UserError
from rvbench.core.progress import say
from rvbench.defaults import RUN_IMAGES
from rvbench.evaluation.measures import Subject
from rvbench.evaluation.prepared import Conditions
from rvbench.models.named import NamedModel, as_module, tensors_of
from rvbench.models.normalization import normalized, user_normalization


def named_subjects(
    setup: Setup, defense: Names | None, model: Names | None, norm: str = "linf", source: Any = None
) -> list[Subject]:
    """The users' models, and then the defenses. With a `source`, they are tested on it instead of the dataset."""
    names, specs = name_list(defense), as_list(model)
    if not names and not specs:
        raise UserError("Nothing to evaluate. Give --defense NAME (see `rvbench list defenses`) or --model SPEC.")
    settings, weights = configure(names, [], setup.profile, setup.settings)[0], setup.defense_weights(names, specs)
    tested = setup if source is None else replace(setup)
    if source is not None:
        tested.inputs = replace(setup.inputs, source=source, _opened={})
    with one_command():
        if names and source is None:
            setup.hold_out(weights)
        own = [tested.suited(named, RUN_IMAGES) for named in setup.own_models(specs, norm)]
        subjects: list[Subject] = [(each.model, each.conditions) for each in own]
        for name in names:
            device, train = setup.torch_device, not setup.no_train
            named = pending_defense(
                name, setup.data, setup.profile, settings[name], device, train=train, weights=weights
            )
            subjects.append((named, tested.conditions(RUN_IMAGES)))
    return subjects


def given_subject(model: Any, data: Any, **options: Any) -> tuple[Setup, tuple[NamedModel, Conditions]]:
    """A model in memory, on its own device and on all of `data` unless the options say otherwise."""
    module = as_module(model)
    home = next((tensor.device for tensor in tensors_of(module)), "cpu")
    setup = Setup(**{"profile": "small", **options, "device": pick_device(options.get("device") or home)})
    if normalize := user_normalization(channel_values("--mean", setup.mean), channel_values("--std", setup.std)):
        module = normalized(module, normalize.to(home))
    inputs = Inputs(source=data, data_dir=setup.data_dir, resize=setup.resize, classes=setup.classes, n=setup.n)
    named, dataset = inputs.suited_to(NamedModel(type(model).__name__, module), setup.torch_device)
    say(dataset.summary())
    conditions = Conditions(
        images=dataset.test.first(len(dataset.test) if setup.n is None else setup.n),
        dataset="data",
        profile=setup.profile,
        seed=setup.seed,
        device=setup.torch_device,
        named_classes=dataset.named_classes,
        batch_size=setup.batch_size,
    )
    return setup, (named, conditions)
