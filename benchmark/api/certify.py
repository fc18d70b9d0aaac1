from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

import torch
from torch import Tensor

from rvbench.api.keywords import Location, findings_of, public
from rvbench.api.notebooks import figures_html
from rvbench.api.options import ModelOptions
from rvbench.api.pictures import picture_path
from rvbench.catalogue.setup import Given, Methods, Models, Radii, Setup, threats_of
from rvbench.catalogue.subjects import named_subjects, one_subject
from rvbench.core.errors import Finding, UserError
from rvbench.evaluation.certification import Certification
from rvbench.evaluation.failures import Failure, PartlyFailed
from rvbench.evaluation.measures import Subject, run_measures
from rvbench.records.certificates import proven, with_attacks
from rvbench.records.naming import Naming
from rvbench.records.schema import CertificateRecord, Json
from rvbench.records.summaries import public_fields
from rvbench.reports.tables import percent


@dataclass(frozen=True, kw_only=True)
class Certificate:
    """The true robust accuracy on these images is at least `certified_accuracy`."""

    certified_accuracy: float
    ci95: tuple[float, float]
    clean_accuracy: float
    n: int
    certified: Tensor = field(repr=False)  # bool; false means unproven, and need not mean broken
    warnings: list[Finding]
    seconds: float

    def _repr_html_(self) -> str:
        figures = {"clean %": percent(self.clean_accuracy), "certified %": percent(self.certified_accuracy, self.ci95)}
        return figures_html({"n": str(self.n), **figures}, self.warnings)


@public
def certify(
    model: Any = None,
    data: Any = None,
    eps: float | str | None = None,
    *,
    defense: Given | None = None,
    norm: str = "linf",
    plot: Location | None = None,
    **options: Unpack[ModelOptions],
) -> Certificate:
    """The share of images on which a ReLU network is proven right at every point within `eps`."""
    measures = [Certification(threat) for threat in threats_of(eps, norm)]
    if len(measures) > 1:
        raise UserError("certify takes one radius. Call it once for each.")
    setup, subject = one_subject(model, data, defense, measures[0].threat.norm, options)
    records, failures = _certify([subject], measures, setup, plot)
    if failures:
        raise failures[0].error
    (record,) = records
    return Certificate(
        **{name: record[name] for name in ("certified_accuracy", "clean_accuracy", "n", "seconds")},
        ci95=tuple(record["certified_ci95"]),
        certified=torch.from_numpy(proven(record)),
        warnings=findings_of(record["warnings"]),
    )


@public
def certificate_records(
    defense: Methods | None = None,
    eps: Radii | None = None,
    *,
    model: Models | None = None,
    norm: str = "linf",
    plot: Location | None = None,
    **options: Unpack[ModelOptions],
) -> list[CertificateRecord]:
    """What `rvbench certify --json` prints."""
    setup = Setup(**options)
    measures = [Certification(threat) for threat in threats_of(eps, norm)]
    stored, failures = _certify(named_subjects(setup, defense, model, measures[0].threat.norm), measures, setup, plot)
    records = list(map(public_fields, stored))
    if failures:
        raise PartlyFailed(failures, records)
    return records


def _certify(
    subjects: Sequence[Subject], measures: Sequence[Certification], setup: Setup, plot: Location | None
) -> tuple[list[Json], list[Failure]]:
    naming, picture = Naming.of(setup.name, [named.name for named, _ in subjects]), picture_path("--plot", plot, setup)
    groups, failures = run_measures(
        subjects, lambda conditions: [(measure, conditions.images) for measure in measures], setup.store, setup.where
    )
    records = naming.applied((record for group in groups for record in group), setup.store)
    records = with_attacks(records, setup.store)
    if picture and not failures:
        from rvbench.reports.measure_plots import plot_certificates

        plot_certificates(list(map(public_fields, records)), picture)
    return records, failures
