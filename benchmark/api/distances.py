from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

import torch
from torch import Tensor

from rvbench.api.keywords import Location, findings_of, public
from rvbench.api.options import InMemoryOptions, ModelOptions
from rvbench.api.pictures import picture_path
from rvbench.attacks.minimal_distance.search import STEPS
from rvbench.catalogue.setup import Names, Radii, Setup, threats_of
from rvbench.catalogue.subjects import given_subject, named_subjects
from rvbench.core.errors import Finding
from rvbench.core.radius import parse_norm
from rvbench.evaluation.distances import MinimalDistance
from rvbench.evaluation.failures import Failure, PartlyFailed
from rvbench.evaluation.measures import Subject, run_measures
from rvbench.records.distances import accuracy_curve, as_array
from rvbench.records.schema import DistanceRecord, Json
from rvbench.records.summaries import public_fields


@dataclass(frozen=True, kw_only=True)
class Distances:
    """Each distance is an upper bound on the true one. The accuracy at a radius is the share of those above it."""

    median: float
    ci95: tuple[float, float]
    clean_accuracy: float
    n: int
    distance: Tensor = field(repr=False)  # 0 where the image is wrong when clean; infinite where nothing was found
    warnings: list[Finding]
    seconds: float


@public
def distances(
    model: Any, data: Any, norm: str = "linf", *, steps: int = STEPS, **options: Unpack[InMemoryOptions]
) -> Distances:
    """How far each image must be changed before the model is wrong. `steps` is the number of gradients for each."""
    measure = MinimalDistance(parse_norm(norm), steps)
    with torch.inference_mode(False):
        setup, subject = given_subject(model, data, **options)
        records, failures = _measure([subject], measure, setup)
    if failures:
        raise failures[0].error
    (record,) = records
    median, low, high = as_array([record["median"], *record["median_ci95"]]).tolist()
    return Distances(
        **{name: record[name] for name in ("clean_accuracy", "n", "seconds")},
        median=median,
        ci95=(low, high),
        distance=torch.from_numpy(as_array(record["distance"])).float(),
        warnings=findings_of(record["warnings"]),
    )


@public
def distance_records(
    defense: Names | None = None,
    eps: Radii | None = None,
    *,
    model: Names | None = None,
    norm: str = "linf",
    steps: int = STEPS,
    plot: Location | None = None,
    **options: Unpack[ModelOptions],
) -> list[DistanceRecord]:
    """What `rvbench distances --json` prints. The radii only choose the points of each `curve`."""
    setup, picture, threats = Setup(**options), picture_path("--plot", plot), threats_of(eps, norm)
    measure, radii = MinimalDistance(threats[0].norm, steps), [threat.eps for threat in threats]
    stored, failures = _measure(named_subjects(setup, defense, model, measure.norm), measure, setup)
    records = [public_fields(each | {"curve": accuracy_curve(as_array(each["distance"]), radii)}) for each in stored]
    if failures:
        raise PartlyFailed(failures, records)
    if picture:
        from rvbench.reports.measure_plots import plot_distances

        plot_distances(records, picture)
    return records


def _measure(subjects: Sequence[Subject], measure: MinimalDistance, setup: Setup) -> tuple[list[Json], list[Failure]]:
    groups, failures = run_measures(subjects, lambda each: [(measure, each.images)], setup.store, setup.where)
    return [record for (record,) in groups], failures
