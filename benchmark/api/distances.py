from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

import torch
from torch import Tensor

from rvbench.api.keywords import Location, findings_of, public
from rvbench.api.notebooks import figures_html
from rvbench.api.options import ModelOptions
from rvbench.api.pictures import picture_path
from rvbench.attacks.minimal_distance.search import STEPS
from rvbench.catalogue.setup import Given, Methods, Models, Radii, Setup, threats_of
from rvbench.catalogue.subjects import named_subjects, one_subject
from rvbench.core.errors import Finding
from rvbench.core.radius import parse_eps, parse_norm
from rvbench.evaluation.distances import MinimalDistance
from rvbench.evaluation.failures import Failure, PartlyFailed
from rvbench.evaluation.measures import Subject, run_measures
from rvbench.records.distances import accuracy_curve, as_array
from rvbench.records.naming import Naming
from rvbench.records.schema import DistanceRecord, Json
from rvbench.records.summaries import public_fields
from rvbench.reports.tables import percent


@dataclass(frozen=True, kw_only=True)
class Distances:
    """Each distance is an upper bound on the true one."""

    median: float
    ci95: tuple[float, float]
    clean_accuracy: float
    n: int
    distance: Tensor = field(repr=False)  # 0 where the image is wrong when clean; infinite where nothing was found
    warnings: list[Finding]
    seconds: float

    def accuracy_at(self, eps: float | str) -> float:
        """The robust accuracy at any radius, which is the share of the distances above it."""
        return float((self.distance.double() > parse_eps(eps, "l2")).double().mean())

    def _repr_html_(self) -> str:
        median = "{:.4g} [{:.4g}, {:.4g}]".format(self.median, *self.ci95)
        figures = {"n": str(self.n), "clean %": percent(self.clean_accuracy), "median distance": median}
        return figures_html(figures, self.warnings)


@public
def distances(
    model: Any = None,
    data: Any = None,
    norm: str = "linf",
    *,
    defense: Given | None = None,
    steps: int = STEPS,
    plot: Location | None = None,
    **options: Unpack[ModelOptions],
) -> Distances:
    """How far each image must be changed before the model is wrong. `steps` is the number of gradients for each."""
    measure = MinimalDistance(parse_norm(norm), steps)
    setup, subject = one_subject(model, data, defense, measure.norm, options)
    records, failures = _measure([subject], measure, setup, plot)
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
    defense: Methods | None = None,
    eps: Radii | None = None,
    *,
    model: Models | None = None,
    norm: str = "linf",
    steps: int = STEPS,
    plot: Location | None = None,
    **options: Unpack[ModelOptions],
) -> list[DistanceRecord]:
    """What `rvbench distances --json` prints. The radii only choose the points of each `curve`."""
    setup, threats = Setup(**options), threats_of(eps, norm)
    measure, radii = MinimalDistance(threats[0].norm, steps), [threat.eps for threat in threats]
    stored, failures = _measure(named_subjects(setup, defense, model, measure.norm), measure, setup, plot)
    records = [public_fields(each | {"curve": accuracy_curve(as_array(each["distance"]), radii)}) for each in stored]
    if failures:
        raise PartlyFailed(failures, records)
    return records


def _measure(
    subjects: Sequence[Subject], measure: MinimalDistance, setup: Setup, plot: Location | None
) -> tuple[list[Json], list[Failure]]:
    naming, picture = Naming.of(setup.name, [named.name for named, _ in subjects]), picture_path("--plot", plot, setup)
    groups, failures = run_measures(subjects, lambda each: [(measure, each.images)], setup.store, setup.where)
    records = naming.applied((record for (record,) in groups), setup.store)
    if picture and not failures:
        from rvbench.reports.measure_plots import plot_distances

        plot_distances(list(map(public_fields, records)), picture)
    return records, failures
