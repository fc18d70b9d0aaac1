from typing import Any, Literal, Unpack, overload

from rvbench.api.keywords import Location, public
from rvbench.api.options import DetectOptions, LoadDetectorOptions
from rvbench.api.pictures import picture_path
from rvbench.catalogue.detectors import guarded_classifier, run_detectors
from rvbench.catalogue.setup import Given, Methods, Radii, Setup, name_list, one_command, threats_of
from rvbench.core.errors import UserError
from rvbench.defenses.detectors.base import GuardedClassifier
from rvbench.records.schema import DetectionRecord, PlannedJob


@overload
def detect(
    detector: Methods | None = None,
    attack: Methods = "pgd",
    eps: Radii | None = None,
    *,
    defense: Given = "standard",
    norm: str = "linf",
    plot: Location | None = None,
    dry_run: Literal[False] = False,
    **options: Unpack[DetectOptions],
) -> list[DetectionRecord]: ...
@overload
def detect(
    detector: Any = ..., attack: Any = ..., eps: Any = ..., *, dry_run: Literal[True], **options: Any
) -> list[PlannedJob]: ...
@public  # type: ignore[misc]  # the second overload takes any keywords
def detect(
    detector: Methods | None = None,
    attack: Methods = "pgd",
    eps: Radii | None = None,
    *,
    defense: Given = "standard",
    norm: str = "linf",
    plot: Location | None = None,
    dry_run: bool = False,
    **options: Unpack[DetectOptions],
) -> list[DetectionRecord] | list[PlannedJob]:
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
    picture = picture_path("--plot", plot, setup)
    with one_command(dry_run):
        records = run_detectors(setup, defense, names, attack_names, threats, dry_run=dry_run)
    if picture and not dry_run:
        from rvbench.reports.measure_plots import plot_detections

        plot_detections(records, picture)
    return records


@public
def load_detector(
    name: Given, defense: Given = "standard", **options: Unpack[LoadDetectorOptions]
) -> GuardedClassifier:
    """A defense behind a fitted detector, on the CPU. What is missing is fitted unless `no_train` is set."""
    return guarded_classifier(Setup(**options), defense, name)
