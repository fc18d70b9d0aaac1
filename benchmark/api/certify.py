from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rvbench.api.keywords import public
from rvbench.api.measuring import measured, only_record
from rvbench.api.messages import findings_of
from rvbench.api.notebooks import figures_html
from rvbench.api.outputs import picture_path
from rvbench.catalogue.setup import Setup
from rvbench.catalogue.subjects import one_subject, subjects_of
from rvbench.core.errors import Finding, UserError
from rvbench.evaluation.measures.certification import Certification
from rvbench.evaluation.measures.per_image import PerImage, complete_records
from rvbench.options import Options
from rvbench.records.certificates import proven, with_attacks
from rvbench.records.schema import CertificateRecord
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


@public("model", "data", "eps")
def certify(options: Options) -> Certificate:
    """The share of images on which a ReLU network is proven right at every point within `eps`."""
    setup, subject = one_subject(options)
    if len(setup.threats) > 1:
        raise UserError("certify takes one radius. Call it once for each.")
    picture, task = picture_path(setup), PerImage(subject, Certification(setup.threats[0]))
    record = only_record(setup, subject, [task], lambda: with_attacks([task.record], setup.store))
    _draw([record], picture)
    return Certificate(
        **{name: record[name] for name in ("certified_accuracy", "clean_accuracy", "n", "seconds")},
        ci95=tuple(record["certified_ci95"]),
        certified=torch.from_numpy(proven(record)),
        warnings=findings_of(record["warnings"]),
    )


def certificate_records(options: Options) -> list[CertificateRecord]:
    """What `rvbench certify --json` prints."""
    setup = Setup(**options)
    measures, picture, subjects = list(map(Certification, setup.threats)), picture_path(setup), subjects_of(setup)
    tasks = [PerImage(subject, measure) for subject in subjects for measure in measures]

    def stored() -> list[Any]:
        return with_attacks([record for group in complete_records(tasks) for record in group], setup.store)

    records = measured(setup, subjects, tasks, stored)
    _draw(records, picture)
    return records


def _draw(records: list[Any], picture: Path | None) -> None:
    if picture:
        from rvbench.reports.measure_plots import plot_certificates

        plot_certificates(list(map(public_fields, records)), picture)
