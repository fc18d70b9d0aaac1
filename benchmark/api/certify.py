from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rvbench.api.keywords import public
from rvbench.api.measuring import measured, only_record
from rvbench.api.notebooks import OneResult
from rvbench.api.outputs import picture_path
from rvbench.catalogue.setup import Setup
from rvbench.catalogue.subjects import one_subject, subjects_of
from rvbench.core.errors import UserError
from rvbench.core.radius import parse_norm
from rvbench.defaults import SMOOTHING_SAMPLES
from rvbench.evaluation.measures.certification import Certification
from rvbench.evaluation.measures.per_image import Measure, PerImage, complete_records
from rvbench.evaluation.measures.smoothing import Smoothing
from rvbench.options import Options
from rvbench.records.certificates import proven, with_attacks
from rvbench.records.schema import CertificateRecord
from rvbench.records.smoothing import at_radius, proven_radii
from rvbench.records.summaries import public_fields
from rvbench.reports.tables import percent


@dataclass(frozen=True, kw_only=True)
class Certificate(OneResult):
    """The true robust accuracy on these images is at least `certified_accuracy`."""

    certified_accuracy: float
    ci95: tuple[float, float]
    certified: Tensor = field(repr=False)  # bool; false means unproven, and need not mean broken

    def _repr_html_(self) -> str:
        return self._html("certified %", percent(self.certified_accuracy, self.ci95))


@dataclass(frozen=True, kw_only=True)
class SmoothedCertificate(Certificate):
    """Every figure is that of the smoothed model. Each image's radius is wrong with a chance of at most `alpha`."""

    sigma: float
    alpha: float
    abstention_rate: float
    radius: Tensor = field(repr=False)  # 0 where it is wrong or abstains
    abstained: Tensor = field(repr=False)

    def accuracy_at(self, eps: float) -> float:
        return (self.radius > eps).double().mean().item()

    def _repr_html_(self) -> str:
        return f"<p>The model as smoothed with sigma {self.sigma:g}.</p>{super()._repr_html_()}"


@public("model", "data", "eps")
def certify(options: Options) -> Certificate:
    """The share of images on which a ReLU network is proven right at every point within `eps`.

    With `sigma`, the proof is in L2 and for any model, but it holds for the smoothed model and not for the given one.
    """
    setup, subject = one_subject(_with_threat(options))
    if len(setup.threats) > 1:
        raise UserError("certify takes one radius. Call it once for each.")
    picture, task = picture_path(setup), PerImage(subject, _measures(setup)[0])
    record = only_record(setup, subject, [task], lambda: _records([task], setup))
    _draw([record], picture)
    ci95 = tuple(record["certified_ci95"])
    if "sigma" not in record:
        return Certificate.of(record, ci95=ci95, certified=torch.from_numpy(proven(record)))
    radius = torch.from_numpy(proven_radii(record))
    abstained = torch.tensor([each is None for each in record["radius"]])
    return SmoothedCertificate.of(
        record, ci95=ci95, certified=radius > record["eps"], radius=radius, abstained=abstained
    )


def certificate_records(options: Options) -> list[CertificateRecord]:
    """What `rvbench certify --json` prints."""
    setup = Setup(**_with_threat(options))
    measures, picture, subjects = _measures(setup), picture_path(setup), subjects_of(setup)
    tasks = [PerImage(subject, measure) for subject in subjects for measure in measures]
    records = measured(setup, subjects, tasks, lambda: _records(tasks, setup))
    _draw(records, picture)
    return records


def _with_threat(options: Options) -> Options:
    if (sigma := options["sigma"]) is None:
        if (options["samples"], options["alpha"]) != (None, None):
            raise UserError("--samples and --alpha are for a smoothed model. Give --sigma too, or leave them out.")
        return options | {"norm": options["norm"] or "linf"}
    if parse_norm(options["norm"] or "l2") != "l2":
        raise UserError("Gaussian smoothing gives a radius in l2. Leave out --norm.")
    return options | {"norm": "l2", "eps": abs(sigma) if options["eps"] is None else options["eps"]}


def _measures(setup: Setup) -> list[Measure]:
    sigma, samples, alpha = setup.options["sigma"], setup.options["samples"], setup.options["alpha"]
    if sigma is None:
        return list(map(Certification, setup.threats))
    smoothing = Smoothing(sigma, samples or SMOOTHING_SAMPLES[setup.profile], 0.001 if alpha is None else alpha)
    smoothing.require_within_reach(setup.threats[-1].eps)
    return [smoothing]


def _records(tasks: list[PerImage], setup: Setup) -> list[Any]:
    """The stored attacks were on the model itself, so they say nothing of the smoothed one."""
    records = [record for group in complete_records(tasks) for record in group]
    if setup.options["sigma"] is None:
        return with_attacks(records, setup.store)
    return [at_radius(record, threat.eps) for record in records for threat in setup.threats]


def _draw(records: list[Any], picture: Path | None) -> None:
    if picture:
        from rvbench.reports.measure_plots import plot_certificates, plot_smoothed

        (plot_smoothed if "sigma" in records[0] else plot_certificates)(list(map(public_fields, records)), picture)
