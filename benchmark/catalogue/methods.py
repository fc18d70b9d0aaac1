"""From names and --set values to configured attacks and trained defenses."""

import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from rvbench.attacks import Attack, attacks
from rvbench.catalogue.plugins import registered_names, typed_name
from rvbench.core.code_digest import code_digests, is_library, names_in
from rvbench.core.errors import UserError, unknown_name
from rvbench.core.keys import digest
from rvbench.core.method import Method
from rvbench.core.registry import Registry
from rvbench.data import datasets
from rvbench.data.extra_images import ExtraImages
from rvbench.data.images import Dataset, Images
from rvbench.defaults import DEFAULT_DATASET
from rvbench.defenses import Defense, defenses, recipes
from rvbench.defenses.detectors import detectors
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split
from rvbench.evaluation.measures.attack import NamedAttack
from rvbench.evaluation.prepared import Conditions, prepare
from rvbench.models.named import NamedModel, as_module
from rvbench.records.schema import Training
from rvbench.records.training import training_of


def route_settings(settings: Mapping[str, Any], methods: Mapping[str, type[Method]]) -> dict[str, dict[str, Any]]:
    """Each method's share of the settings: KEY goes to all that have it, and NAME.KEY to that one, which wins."""
    routed: dict[str, dict[str, Any]] = {name: {} for name in methods}
    for key in sorted(settings, key=lambda key: "." in key):
        owner, _, setting = key.rpartition(".")
        if owner and owner not in methods:
            raise unknown_name(f"method in --set {key}:", owner, methods)
        candidates = [owner] if owner else list(methods)
        takers = [name for name in candidates if setting in methods[name].setting_names()]
        if not takers:
            raise unknown_name(
                "setting", setting, (known for name in candidates for known in methods[name].setting_names())
            )
        for name in takers:
            routed[name][setting] = settings[key]
    return routed


def named_attack(name: str, profile: str, settings: Mapping[str, Any] | None = None) -> NamedAttack:
    attack = attacks[name].create(profile, **(settings or {}))
    return NamedAttack(name, attack, attack.changes_from(attacks[name].create(profile)))


class Chosen(NamedTuple):
    defenses: dict[str, dict[str, Any]]  # the settings of each by its name, in the order given
    attacks: list[NamedAttack]
    detectors: dict[str, dict[str, Any]]


def configure(given: Mapping[Registry, Sequence[Any]], profile: str, settings: Mapping[str, Any]) -> Chosen:
    """All the methods of a command, checked before any work starts.

    A method is given as a name, as FILE.py:CLASS, as a class or as an object.
    """
    names = {registry: registered_names(registry, methods) for registry, methods in given.items()}
    routed = route_settings(settings, {name: registry[name] for registry in given for name in names[registry]})
    chosen: dict[Registry, list[tuple[str, dict[str, Any]]]] = {defenses: [], attacks: [], detectors: []}
    for registry, methods in given.items():
        pairs = zip(names[registry], methods, strict=True)
        chosen[registry] = [(name, _own_settings(method) | routed[name]) for name, method in pairs]
        for name, values in chosen[registry]:
            registry[name].create(profile, **values)
            if registry is not attacks and dict(chosen[registry])[name] != values:
                raise UserError(
                    f"The {registry.kind} {name} is given twice, with other settings. Make a call for each."
                )
    named = [named_attack(name, profile, values) for name, values in chosen[attacks]]
    return Chosen(dict(chosen[defenses]), named, dict(chosen[detectors]))


def _own_settings(given: Any) -> dict[str, Any]:
    """An attack runs as it is. A defense's other defaults are its paper's, so the profile must replace them."""
    if not isinstance(given, Method):
        return {}
    return given.settings() if isinstance(given, Attack) else given.given_settings()


def recipe_for(name: str, dataset: Dataset, profile: str, settings: Mapping[str, Any]) -> recipes.Recipe:
    training = dataset.train
    if training.labels.min() < 0 or training.labels.max() < 1:
        raise UserError(f"Training needs labels from 0 upwards and at least 2 classes; check those of {dataset.name}.")
    classes = max(len(dataset.class_names), int(training.labels.max()) + 1)
    channels, height, width = training.shape
    defense = defenses[name].create(profile, dataset.family, **settings)
    file = defense.extra_images()[0]
    extra = ExtraImages(Path(file).expanduser().absolute(), dataset.test, classes) if file else None
    return recipes.Recipe(
        name=name,
        defense=defense,
        task=Task(channels, height, width, classes),
        training_digest=digest(training.digest, extra.digest, dataset.test.digest) if extra else training.digest,
        dataset=dataset.name,
        profile=profile,
        training_images=partial(_in_memory, training, extra),
        test_accuracy=partial(_test_accuracy, dataset.test),
        command=_train_command(name, dataset, profile, settings),
    )


def _train_command(name: str, dataset: Dataset, profile: str, settings: Mapping[str, Any]) -> str:
    """In full, because --seed and --batch-size would make `train` train other weights."""
    words = ["rvbench", "train", "--defense", typed_name(defenses, name), "--profile", profile]
    words += [word for setting, value in settings.items() for word in ("--set", f"{setting}={value}")]
    if dataset.name not in datasets.names():
        return f"`{shlex.join(words)}`, adding only your --dataset and any flags that say how to read it"
    folder = "" if dataset.name == DEFAULT_DATASET else ", adding only your --data-dir if you gave one"
    return f"`{shlex.join([*words, '--dataset', dataset.name])}`{folder}"


def named_defense(trained: recipes.Trained, dataset: Dataset, profile: str) -> NamedModel:
    name, description = trained.description["defense"], trained.description
    changes = trained.defense.changes_from(defenses[name].create(profile, dataset.family))
    if description["dataset"] != dataset.name:
        changes["trained_on"] = description["dataset"]
    settings = {**trained.defense.keyed_settings(), "version": trained.defense.version}
    code, training = code_digests(trained.defense), _training(name, trained)
    model = as_module(trained.model)
    return NamedModel(name, model, description["clean_accuracy"], settings, changes, code, training=training)


def _training(name: str, trained: recipes.Trained) -> Training:
    """A user's defense inherits the settings `arch` and `train_eps`, whether or not it uses them."""
    kind, parameters = type(trained.defense), sum(each.numel() for each in trained.model.parameters())
    training = training_of(name, trained.defense.settings(), parameters)
    if not is_library(kind.build.__module__):
        training["architecture"] = f"its own {type(trained.model).__name__}"
    methods = (
        each
        for parent in kind.__mro__
        if parent is not Defense
        for key, each in vars(parent).items()
        if key[:2] != "__"
    )
    used = {name for each in methods if isinstance(each, FunctionType) for name in names_in(each.__code__)}
    if not is_library(kind.__module__) and not used & {"craft", "threat", "train_eps"}:
        training["train_eps"] = None
    return training


def defense_in_file(name: str, settings: Mapping[str, Any], weights: Path) -> recipes.Trained:
    trained = recipes.load(weights, settings)
    stored, used = trained.description["settings"], trained.defense.settings()
    if fixed := [key for key in settings if stored.get(key) == used.get(key)]:  # only a cut path may be given
        raise UserError(f"{weights} fixes the settings of {name}; leave out --set {fixed[0]}.")
    if trained.description["defense"] != name:
        raise UserError(f"{weights} holds the defense {trained.description['defense']}, not {name}.")
    return trained


def _in_memory(images: Images, extra: ExtraImages | None = None) -> Split:
    return Split(images.pixels, images.labels, _in_memory(extra.images) if extra else None)


def _test_accuracy(images: Images, model: nn.Module) -> dict[str, Any]:
    images = images.first(min(len(images), 2000))
    conditions = Conditions(images=images, dataset="", profile="", seed=0, device=next(model.parameters()).device)
    with prepare(NamedModel("", model), conditions) as prepared:
        return {**prepared.clean_fields(prepared.clean_in_one_draw()), "n": len(images)}
