from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

import torch
from torch import Tensor

from rvbench.api.keywords import Location, findings_of, public
from rvbench.api.options import InMemoryOptions, ModelOptions
from rvbench.api.pictures import picture_path
from rvbench.catalogue.setup import Names, Radii, Setup, threats_of
from rvbench.catalogue.subjects import given_subject, named_subjects
from rvbench.core.errors import Finding, UserError
from rvbench.evaluation.certification import Certification
from rvbench.evaluation.failures import Failure, PartlyFailed
from rvbench.evaluation.measures import Subject, run_measures
from rvbench.records.certificates import proven, with_attacks
from rvbench.records.schema import CertificateRecord, Json
from rvbench.records.summaries import public_fields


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


@public
def certify(
    model: Any, data: Any, eps: float | str | None = None, *, norm: str = "linf", **options: Unpack[InMemoryOptions]
) -> Certificate:
    """The share of images on which a ReLU network is proven right at every point within `eps`."""
    measures = [Certification(threat) for threat in threats_of(eps, norm)]
    if len(measures) > 1:
        raise UserError("certify takes one radius. Call it once for each.")
    with torch.inference_mode(False):
        setup, subject = given_subject(model, data, **options)
        records, failures = _certify([subject], measures, setup)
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
    defense: Names | None = None,
    eps: Radii | None = None,
    *,
    model: Names | None = None,
    norm: str = "linf",
    plot: Location | None = None,
    **options: Unpack[ModelOptions],
) -> list[CertificateRecord]:
    """What `rvbench certify --json` prints."""
    setup, picture = Setup(**options), picture_path("--plot", plot)
    measures = [Certification(threat) for threat in threats_of(eps, norm)]
    stored, failures = _certify(named_subjects(setup, defense, model, measures[0].threat.norm), measures, setup)
    records = list(map(public_fields, stored))
    if failures:
        raise PartlyFailed(failures, records)
    if picture:
        from rvbench.reports.measure_plots import plot_certificates

        plot_certificates(records, picture)
    return records


def _certify(
    subjects: Sequence[Subject], measures: Sequence[Certification], setup: Setup
) -> tuple[list[Json], list[Failure]]:
    groups, failures = run_measures(
        subjects, lambda conditions: [(measure, conditions.images) for measure in measures], setup.store, setup.where
    )
    return with_attacks([record for group in groups for record in group], setup.store), failures
