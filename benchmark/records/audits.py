"""What an audit found, kept so that it stands beside every later figure of that model and threat."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rvbench.core.keys import digest
from rvbench.records.schema import RankedRow, Remark, StoredRun
from rvbench.records.store import Store

_KEPT = ("defense", "defense_changes", "dataset", "profile", "n", "seed", "norm", "eps", "notes")


def keep_audit(store: Store, worst: StoredRun, findings: Sequence[Remark]) -> None:
    """It replaces an earlier audit of the same model, images, threat and seed."""
    if store.folder:
        origin = {name: worst["provenance"][name] for name in ("model_key", "weights_sha256", "data_sha256")}
        record = {name: value for name, value in worst.items() if name in _KEPT}
        record |= {"warnings": list(findings), "provenance": origin}
        key = digest(origin, worst["norm"], worst["eps"], worst["seed"])
        if store.read("audits", key) != record:
            store.write("audits", key, record)


def with_audit_findings(rows: Iterable[RankedRow], store: Store) -> list[RankedRow]:
    findings: dict[tuple, list[Remark]] = defaultdict(list)
    for audit in store.all("audits"):
        for subject in _subjects(audit):
            findings[subject] += audit["warnings"]
    results = []
    for row in rows:
        warnings = [*(each for subject in _subjects(row) for each in findings.get(subject, ())), *row["warnings"]]
        results.append(row | {"warnings": list({each["code"]: each for each in warnings}.values())})
    return results


def _subjects(record: Mapping[str, Any]) -> list[tuple]:
    """A user's model has another key on other images, so there it is known by its weights and name."""
    origin, threat = record["provenance"], (record["norm"], record["eps"])
    return [(origin["model_key"], *threat), (origin["weights_sha256"], record["defense"], *threat)]
