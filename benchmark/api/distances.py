from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rvbench.api.keywords import public
from rvbench.api.measuring import measured, only_record
from rvbench.api.notebooks import OneResult
from rvbench.api.outputs import picture_path
from rvbench.catalogue.setup import Setup, threats_of
from rvbench.catalogue.subjects import one_subject, subjects_of
from rvbench.core.radius import parse_eps
from rvbench.evaluation.distances import MinimalDistance
from rvbench.evaluation.measures.per_image import PerImage
from rvbench.options import Options
from rvbench.records.distances import accuracy_curve, as_array
from rvbench.records.schema import DistanceRecord
from rvbench.records.summaries import public_fields


@dataclass(frozen=True, kw_only=True)
class Distances(OneResult):
    """Each distance is an upper bound on the true one."""

    median: float
    ci95: tuple[float, float]
    distance: Tensor = field(repr=False)  # 0 where the image is wrong when clean; infinite where nothing was found

    def accuracy_at(self, eps: float | str) -> float:
        """The robust accuracy at any radius, which is the share of the distances above it."""
        return float((self.distance.double() > parse_eps(eps, "l2")).double().mean())

    def _repr_html_(self) -> str:
        return self._html("median distance", "{:.4g} [{:.4g}, {:.4g}]".format(self.median, *self.ci95))


@public("model", "data", "norm")
def distances(options: Options) -> Distances:
    """How far each image must be changed before the model is wrong."""
    setup, subject = one_subject(options)
    picture, task = picture_path(setup), PerImage(subject, _measure(setup))
    record = only_record(setup, subject, [task], lambda: [task.record])
    _draw([record], picture)
    median, low, high = as_array([record["median"], *record["median_ci95"]]).tolist()
    distance = torch.from_numpy(as_array(record["distance"])).float()
    return Distances.of(record, median=median, ci95=(low, high), distance=distance)


def distance_records(options: Options) -> list[DistanceRecord]:
    """What `rvbench distances --json` prints. The radii only choose the points of each `curve`."""
    setup, radii = Setup(**options | {"eps": None}), [each.eps for each in threats_of(options["eps"], options["norm"])]
    picture, subjects = picture_path(setup), subjects_of(setup)
    tasks = [PerImage(subject, _measure(setup)) for subject in subjects]

    def with_curves() -> list[Any]:
        stored = (task.record for task in tasks if task.record)
        return [each | {"curve": accuracy_curve(as_array(each["distance"]), radii)} for each in stored]

    records = measured(setup, subjects, tasks, with_curves)
    _draw(records, picture)
    return records


def _measure(setup: Setup) -> MinimalDistance:
    norm, steps = setup.threats[0].norm, setup.options["steps"]
    return MinimalDistance(norm, steps) if steps else MinimalDistance(norm)


def _draw(records: list[Any], picture: Path | None) -> None:
    if picture:
        from rvbench.reports.measure_plots import plot_distances

        plot_distances(list(map(public_fields, records)), picture)
