"""From names and settings to fitted detectors in front of a classifier, and to their measurement."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rvbench.attacks import attacks
from rvbench.catalogue.methods import chosen_methods, loaded_or_pending, named_attack, pending_defense, recipe_for
from rvbench.catalogue.setup import Setup
from rvbench.core.code_digest import code_digests
from rvbench.core.errors import UserError
from rvbench.core.registry import Registry
from rvbench.core.threat import Threat
from rvbench.defaults import DETECT_IMAGES
from rvbench.defenses import defenses, recipes
from rvbench.defenses.detectors import detectors
from rvbench.defenses.detectors.base import GuardedClassifier, threshold_rank
from rvbench.defenses.detectors.fitting import DetectorRecipe
from rvbench.evaluation.cells import require_norms
from rvbench.evaluation.detection import DetectionSetup, plan_detection, run_detection
from rvbench.evaluation.failures import Failure, PartlyFailed
from rvbench.evaluation.scheduler import PendingModel, Scheduler
from rvbench.models.named import NamedModel
from rvbench.records.naming import Naming
from rvbench.records.summaries import public_fields

AWARE_ATTACKS = ("orthogonal_pgd", "cascade")


def run_detectors(
    setup: Setup,
    given_defense: Any,
    given_detectors: list[Any],
    given_attacks: list[Any],
    threats: list[Threat],
    *,
    dry_run: bool,
) -> list[Any]:
    given: dict[Registry, list[Any]] = {defenses: [given_defense], detectors: given_detectors}
    given[attacks] = [*given_attacks, *AWARE_ATTACKS]
    (defense,), chosen, of_attacks = chosen_methods(given, setup.profile, setup.settings)
    named = [named_attack(name, setup.profile, values) for name, values in of_attacks]
    unaware, aware = named[: len(given_attacks)], named[len(given_attacks) :]
    naming = Naming.of(setup.name, [name for name, _ in chosen])
    require_norms([*unaware, *aware], threats)
    classifier = _classifier(setup, *defense)
    detection = DetectionSetup(classifier, unaware, aware, setup.conditions(DETECT_IMAGES))
    if dry_run:
        guards = [_guard(setup, *each, classifier) for each in chosen]
        return plan_detection(detection, guards, threats, setup.store)
    classifier = _only(setup, classifier)
    fitted, failures = _trained(setup, [_guard(setup, *each, classifier) for each in chosen])
    records, failed = run_detection(
        replace(detection, classifier=classifier), fitted, threats, setup.store, setup.where
    )
    records = [public_fields(naming.of_detector(record)) for record in records]
    if failures or failed:
        raise PartlyFailed([*failures, *failed], records)
    return records


def guarded_classifier(setup: Setup, given_defense: Any, given_detector: Any) -> GuardedClassifier:
    given: dict[Registry, list[Any]] = {defenses: [given_defense], detectors: [given_detector]}
    (defense,), (detector,) = chosen_methods(given, setup.profile, setup.settings)
    model = _only(setup, _guard(setup, *detector, _only(setup, _classifier(setup, *defense)))).model
    assert isinstance(model, GuardedClassifier)
    return model


def _classifier(setup: Setup, defense: str, settings: Mapping[str, Any]) -> NamedModel | PendingModel:
    weights = setup.defense_weights([defense], [])
    setup.hold_out(weights)
    return pending_defense(
        defense, setup.data, setup.profile, settings, setup.torch_device, train=not setup.no_train, weights=weights
    )


def _guard(
    setup: Setup, name: str, settings: Mapping[str, Any], classifier: NamedModel | PendingModel
) -> NamedModel | PendingModel:
    if isinstance(classifier, PendingModel):
        bare = classifier.finish
        return PendingModel(name, classifier.recipe, lambda trained: _guard(setup, name, settings, bare(trained)))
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
        classifier_code=[*classifier.code, classifier.settings] if classifier.code else [],
        unseen=unseen,
        task=origin.task,
        training_digest=origin.training_digest,
        training_images=origin.training_images,
        dataset=data.name,
        profile=setup.profile,
    )
    identity = {**detector.keyed_settings(), "version": detector.version, "classifier": classifier.settings}
    named = partial(
        NamedModel,
        name,
        settings=identity | {"source": []},  # a field of the released keys
        code=[*classifier.code, *code_digests(detector)],
        changes=detector.changes_from(detectors[name].create(setup.profile, data.family)),
    )
    if setup.no_train:
        return named(recipes.obtain(recipe, setup.torch_device, train=False))
    return loaded_or_pending(name, recipe, named)


def _trained(setup: Setup, models: Sequence[NamedModel | PendingModel]) -> tuple[list[NamedModel], list[Failure]]:
    """In their order, without those whose training failed."""
    ready = {index: named for index, named in enumerate(models) if isinstance(named, NamedModel)}
    failures: list[Failure] = []
    if len(ready) < len(models):
        with Scheduler(setup.store, setup.where) as scheduler:
            for index, named in enumerate(models):
                scheduler.once_trained(named, setup.torch_device, partial(ready.__setitem__, index), failures)
            scheduler.run()
    return [ready[index] for index in sorted(ready)], failures


def _only(setup: Setup, named: NamedModel | PendingModel) -> NamedModel:
    ready, failures = _trained(setup, [named])
    if failures:
        raise PartlyFailed(failures, [])
    return ready[0]
