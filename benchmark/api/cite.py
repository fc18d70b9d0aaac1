from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from rvbench.attacks import attacks
from rvbench.attacks.external.autoattack import StagedAttack
from rvbench.core.errors import UserError
from rvbench.records.summaries import WORST_CASE, attack_label, changes_label
from rvbench.reports.paragraph import paragraph


def cite(records: Sequence[Any]) -> str:
    """What `rvbench run --cite` prints: a paragraph of LaTeX on these records of `run`, and its BibTeX entries."""
    if not isinstance(records, Sequence) or not records or not all("source" in record for record in records):
        raise UserError("cite takes the records that rvbench.run returns.")
    return paragraph(records, {attack_label(run): _details(run) for run in records if run["attack"] != WORST_CASE})


def _details(run: Any) -> str:
    name, kind = run["attack"], attacks[run["attack"]]
    is_built_in = kind.__module__.startswith("rvbench.")
    if is_built_in and issubclass(kind, StagedAttack):
        return f"the authors' code in pyautoattack {version('pyautoattack')}"
    settings = kind.create(run["profile"], **run["attack_changes"]).settings()
    unchanged = {key: value for key, value in settings.items() if key not in {*run["attack_changes"], *run}}
    if name.startswith("torchattacks:"):
        origin = f"torchattacks {version('torchattacks')}"
    else:
        origin = "rvbench's implementation" if is_built_in else kind.citation
        origin = f"{origin}, version {kind.version}".removeprefix(", ")
    return "; ".join(filter(None, [origin, changes_label(unchanged)]))
