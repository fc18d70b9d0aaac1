"""Proofs beside attacks. The true robust accuracy lies between their figures, and neither may contradict the other."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from rvbench.records.outcomes import Outcomes, worst_case
from rvbench.records.schema import Json, Remark, StoredRun
from rvbench.records.store import Store
from rvbench.records.summaries import accuracy_fields, robust_outcomes

Run = TypeVar("Run", bound=StoredRun)


def proven(certificate: Mapping[str, Any]) -> np.ndarray:
    return Outcomes.from_json(certificate["outcomes"]["certified"]).score > 0


def with_certificates(runs: Sequence[Run], store: Store) -> list[Run]:
    """Each run with the certified accuracy at its threat, if the store has one that the run does not contradict."""
    certificates, results = _by_subject(store.all("certificates")), []
    for run in runs:
        known = certificates.get(_subject(run), []) if certificates else []
        same = [each for each in known if each["eps"] == run["eps"]]
        added: Any = {}
        if warning := _contradiction(known, [run]):
            added = {"warnings": [*run["warnings"], warning]}
        elif same and "target" not in run:
            best = max(same, key=lambda each: each["certified_accuracy"])
            added = {name: best[name] for name in ("certified_accuracy", "certified_ci95")}
        results.append(run | added)
    return results


def with_attacks(certificates: Sequence[Json], store: Store) -> list[Json]:
    """Each certificate with the worst case of the stored attacks at its threat, or None if there are none."""
    runs, results = _by_subject(store.all("runs")), []
    for certificate in certificates:
        known = runs.get(_subject(certificate), []) if runs else []
        same = [robust_outcomes(run) for run in known if run["eps"] == certificate["eps"]]
        upper = accuracy_fields(worst_case(same)) if same else {"robust_accuracy": None, "ci95": None}
        warnings = [*certificate["warnings"], *filter(None, [_contradiction([certificate], known)])]
        results.append({**certificate, **upper, "warnings": warnings})
    return results


def _subject(record: Mapping[str, Any]) -> tuple:
    return record["provenance"]["model_key"], record["provenance"]["data_sha256"], record["norm"]


def _by_subject(records: Iterable[Any]) -> dict[tuple, list[Any]]:
    groups = defaultdict(list)
    for record in records:
        groups[_subject(record)].append(record)
    return groups


def _contradiction(certificates: Sequence[Json], runs: Sequence[StoredRun]) -> Remark | None:
    """A proof also covers every smaller radius."""
    broken = {
        int(image)
        for certificate in certificates
        for run in runs
        if run["eps"] <= certificate["eps"]
        for image in np.flatnonzero(proven(certificate) & (robust_outcomes(run).per_sample < 1))
    }
    message = (
        f"An attack broke {len(broken)} certified image(s), of which the first is number {min(broken, default=0)}. "
        "Do not report the certified accuracy. Either the model changed in between, so run both with a new --results, "
        "or the proof has a fault."
    )
    return {"code": "certificate_broken", "message": message} if broken else None
