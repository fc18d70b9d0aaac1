"""A detector in front of a classifier."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from rvbench.catalogue.methods import recipe_for
from rvbench.catalogue.setup import Setup
from rvbench.core.code_digest import code_digests
from rvbench.core.errors import UserError
from rvbench.defenses.detectors import detectors
from rvbench.defenses.detectors.base import threshold_rank
from rvbench.defenses.detectors.fitting import DetectorRecipe
from rvbench.evaluation.engine.models import Model, Weights
from rvbench.models.named import NamedModel

AWARE_ATTACKS = ("orthogonal_pgd", "cascade")


def guard_model(setup: Setup, classifier: Model, name: str, settings: Mapping[str, Any]) -> Model:
    return Model(name, lambda: _weights(setup, classifier.named, name, settings), base=classifier)


def _weights(setup: Setup, classifier: NamedModel, name: str, settings: Mapping[str, Any]) -> Weights:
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
    return setup.weights(recipe, named)
