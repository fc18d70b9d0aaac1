from rvbench.api.keywords import public
from rvbench.api.measuring import finished, run_tasks
from rvbench.api.outputs import picture_path
from rvbench.catalogue.detectors import AWARE_ATTACKS, guard_model
from rvbench.catalogue.setup import Setup, name_list
from rvbench.catalogue.subjects import defense_models, subjects_of
from rvbench.core.errors import UserError
from rvbench.defenses.detectors.base import GuardedClassifier
from rvbench.evaluation.engine.models import Model, Subject
from rvbench.evaluation.measures.detection import detections, unaware_cells
from rvbench.options import Options
from rvbench.records.naming import Naming
from rvbench.records.schema import DetectionRecord


@public("detector", "attack", "eps")
def detect(options: Options) -> list[DetectionRecord]:
    """Each detector in front of `defense`, against `attack` and against an attacker who knows the detector."""
    setup = Setup(AWARE_ATTACKS, **options)
    if not name_list(options["detector"]):
        raise UserError("Nothing to evaluate. Give --detector NAME; see `rvbench list detectors`.")
    picture, guards, (classifier,) = picture_path(setup), _guards(setup), subjects_of(setup)
    naming, attacks = Naming.of(options["name"], list(map(str, guards))), setup.methods.attacks
    unaware, aware = attacks[: -len(AWARE_ATTACKS)], attacks[-len(AWARE_ATTACKS) :]
    cells = [unaware_cells(classifier, unaware, threat) for threat in setup.threats]
    tasks = [
        task
        for guard in (Subject(model, classifier.conditions) for model in guards)
        for of_one_threat in cells
        for task in detections(guard, of_one_threat, aware, f"{classifier} + {guard}")
    ]
    failures = run_tasks(setup, tasks)
    records = finished((naming.of_detector(task.record) for task in tasks if task.record), failures)
    if picture:
        from rvbench.reports.measure_plots import plot_detections

        plot_detections(records, picture)
    return records


@public("name", "defense")
def load_detector(options: Options) -> GuardedClassifier:
    """A defense behind a fitted detector, on the CPU. What is missing is fitted unless `no_train` is set."""
    setup = Setup(**options | {"detector": options["name"]})
    guarded = setup.loaded(_guards(setup)).model
    assert isinstance(guarded, GuardedClassifier)
    return guarded


def _guards(setup: Setup) -> list[Model]:
    """Each has a classifier of its own, so that none is fitted on one that has been moved for an attack."""
    if len(setup.defenses) != 1:
        raise UserError("A detector guards one defense. Give one name to --defense, and make a call for each.")
    return [guard_model(setup, defense_models(setup)[0], *each) for each in setup.methods.detectors.items()]
