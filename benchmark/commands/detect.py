from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rvbench.attacks import attacks
from rvbench.catalogue import named_attack, planned, planned_subject, recipe_for, route_settings
from rvbench.commands.run import PartlyFailed
from rvbench.commands.setup import Names, Radii, Setup, name_list, threats_of
from rvbench.core.errors import UserError
from rvbench.core.method import Method
from rvbench.defenses import defenses, zoo
from rvbench.defenses.detectors import detectors
from rvbench.defenses.detectors.base import GuardedClassifier, threshold_rank
from rvbench.defenses.detectors.fitting import DetectorRecipe
from rvbench.evaluation.detection import Trial, forecast_detection, run_detection
from rvbench.evaluation.plan import Failure, Plan, Untrained
from rvbench.evaluation.subject import Subject, source_digests
from rvbench.records.store import Record
from rvbench.records.summaries import public_fields

AWARE_ATTACKS = ("orthogonal_pgd", "cascade")

DETECT_IMAGES = {"quick": 128, "small": 1000, "paper": 10_000}  # where --n is not given


def detect(
    detector: Names | None = None,
    attack: Names = "pgd",
    eps: Radii | None = None,
    *,
    defense: str = "standard",
    norm: str = "linf",
    dry_run: bool = False,
    **options: Any,
) -> list[Record]:
    """Each detector in front of `defense`, against `attack` and against an attacker who knows the detector.

    With `dry_run` the records describe the plan instead, and nothing is fitted or attacked.
    """
    setup, threats, names, attack_names = (
        Setup(**options),
        threats_of(eps, norm),
        name_list(detector),
        name_list(attack),
    )
    if not names:
        raise UserError("Nothing to evaluate. Give --detector NAME; see `rvbench list detectors`.")
    if not attack_names:
        raise UserError("No attack was given. See `rvbench list attacks`.")
    settings = _settings(setup, defense, names, [*attack_names, *AWARE_ATTACKS])
    unaware, aware = (
        [named_attack(name, setup.profile, settings[name]) for name in group] for group in (attack_names, AWARE_ATTACKS)
    )
    classifier = _classifier(setup, defense, settings[defense])
    trial = Trial(classifier, unaware, aware, setup.conditions(DETECT_IMAGES))
    if dry_run:
        guards = [_guard(setup, name, settings[name], classifier) for name in names]
        return forecast_detection(trial, guards, threats, setup.store)
    classifier = _only(setup, classifier)
    fitted, failures = _trained(setup, [_guard(setup, name, settings[name], classifier) for name in names])
    records, failed = run_detection(replace(trial, classifier=classifier), fitted, threats, setup.store, setup.where)
    records = [public_fields(record) for record in records]
    if failures or failed:
        raise PartlyFailed([*failures, *failed], records)
    return records


def load_detector(name: str, defense: str = "standard", **options: Any) -> GuardedClassifier:
    """A defense behind a fitted detector, on the CPU. What is missing is fitted unless `no_train` is set."""
    setup = Setup(**options)
    settings = _settings(setup, defense, [name], [])
    classifier = _only(setup, _classifier(setup, defense, settings[defense]))
    model = _only(setup, _guard(setup, name, settings[name], classifier)).model
    assert isinstance(model, GuardedClassifier)
    return model


def _settings(setup: Setup, defense: str, names: list[str], attack_names: list[str]) -> dict[str, dict[str, Any]]:
    """Each method's share of --set. Every name and value is checked before any work starts."""
    methods: dict[str, type[Method]] = {defense: defenses[defense]}
    methods |= {name: detectors[name] for name in names} | {name: attacks[name] for name in attack_names}
    routed = route_settings(setup.settings, methods)
    for name, method in methods.items():
        method.create(setup.profile, **routed[name])
    return routed


def _classifier(setup: Setup, defense: str, settings: Mapping[str, Any]) -> Subject | Untrained:
    weights = setup.defense_weights([defense], [])
    setup.hold_out(weights)
    return planned_subject(
        defense, setup.data, setup.profile, settings, setup.torch_device, train=not setup.no_train, weights=weights
    )


def _guard(
    setup: Setup, name: str, settings: Mapping[str, Any], classifier: Subject | Untrained
) -> Subject | Untrained:
    if isinstance(classifier, Untrained):
        bare = classifier.subject
        return Untrained(name, classifier.recipe, lambda trained: _guard(setup, name, settings, bare(trained)))
    data, detector = setup.data, detectors[name].create(setup.profile, setup.data.family, **settings)
    if objection := detector.objection(classifier.model):
        raise UserError(f"{name} cannot guard {classifier.name}: {objection}. Use another --defense, or mae_det.")
    assert classifier.settings
    origin, unseen = recipe_for(classifier.name, data, setup.profile, {}), classifier.settings["validation_size"]
    held_out = min(
        detector.validation_size, len(data.train) // 5, unseen if detector.reads_classifier else len(data.train)
    )
    threshold_rank(held_out, detector.false_positive_rate)  # refuses before the fit what would fail after it
    recipe = DetectorRecipe(
        name=name,
        detector=detector,
        classifier=classifier.model,
        unseen=unseen,
        task=origin.task,
        training_digest=origin.training_digest,
        training_images=origin.training_images,
        dataset=data.name,
        profile=setup.profile,
    )
    identity = {**detector.keyed_settings(), "version": detector.version, "classifier": classifier.settings}
    subject = partial(
        Subject,
        name,
        settings=identity | {"source": source_digests({type(detector)})},
        changes=detector.changes_from(detectors[name].create(setup.profile, data.family)),
    )
    if setup.no_train:
        return subject(zoo.obtain(recipe, setup.torch_device, train=False))
    return planned(name, recipe, subject)


def _trained(setup: Setup, subjects: Sequence[Subject | Untrained]) -> tuple[list[Subject], list[Failure]]:
    """In their order, without those whose training failed."""
    ready = {index: subject for index, subject in enumerate(subjects) if isinstance(subject, Subject)}
    failures: list[Failure] = []
    if len(ready) < len(subjects):
        with Plan(setup.store, setup.where) as plan:
            for index, subject in enumerate(subjects):
                plan.once_trained(subject, setup.torch_device, partial(ready.__setitem__, index), failures)
            plan.run()
    return [ready[index] for index in sorted(ready)], failures


def _only(setup: Setup, subject: Subject | Untrained) -> Subject:
    ready, failures = _trained(setup, [subject])
    if failures:
        raise PartlyFailed(failures, [])
    return ready[0]
