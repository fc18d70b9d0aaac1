"""What an audit found, kept so that it stands beside every later figure of that model and threat."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rvbench.core.keys import digest
from rvbench.records.schema import Json, RankedRow, Remark, StoredRun
from rvbench.records.store import Store

_KEPT = ("defense", "defense_changes", "dataset", "profile", "n", "seed", "norm", "eps", "notes")


def keep_audit(store: Store, worst: StoredRun, findings: Sequence[Remark], checks: Sequence[str]) -> None:
    """It replaces an earlier audit only if that had the same checks, since fewer checks cannot clear a finding."""
    if store.folder:
        origin = {name: worst["provenance"][name] for name in ("model_key", "weights_sha256", "data_sha256")}
        record = {name: value for name, value in worst.items() if name in _KEPT}
        record |= {"warnings": list(findings), "provenance": origin}
        key = digest(origin, worst["norm"], worst["eps"], worst["seed"], sorted(checks))
        if store.read("audits", key) != record:
            store.write("audits", key, record)


def with_audit_findings(rows: Iterable[RankedRow], store: Store) -> list[RankedRow]:
    audits: dict[tuple, list[Json]] = defaultdict(list)
    for audit in store.all("audits"):
        audits[_subject(audit)].append(audit)
    results = []
    for row in rows:
        found = [each for audit in audits.get(_subject(row), ()) if _is_about(audit, row) for each in audit["warnings"]]
        results.append(row | {"warnings": list({each["code"]: each for each in [*found, *row["warnings"]]}.values())})
    return results


def _subject(record: Mapping[str, Any]) -> tuple:
    return record["provenance"]["weights_sha256"], record["norm"], record["eps"]


def _is_about(audit: Json, row: RankedRow) -> bool:
    """A user's model has another key on other images, so there it is known by its weights and name."""
    theirs, ours = audit["provenance"], row["provenance"]
    same_name = (audit["defense"], audit["defense_changes"]) == (row["defense"], row["defense_changes"])
    return bool(
        theirs["model_key"] == ours["model_key"] or (same_name and theirs["data_sha256"] != ours["data_sha256"])
    )
