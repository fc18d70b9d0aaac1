from dataclasses import dataclass, field

import torch
from torch import Tensor

from rvbench.api.keywords import public
from rvbench.api.measuring import only_record
from rvbench.api.messages import findings_of
from rvbench.api.notebooks import figures_html
from rvbench.attacks import Attack, attacks
from rvbench.catalogue.setup import name_list
from rvbench.catalogue.subjects import borrowed_subject
from rvbench.core.errors import Finding, UserError
from rvbench.evaluation.kept_points import Keep
from rvbench.evaluation.measures.attack import NamedAttack, curves, with_worst_case
from rvbench.evaluation.measures.examples import Examples
from rvbench.options import Options
from rvbench.records.certificates import with_certificates
from rvbench.records.schema import Json
from rvbench.reports.tables import percent


@dataclass(frozen=True, kw_only=True)
class Result:
    """Under several attacks, each sample's worst case. Passes are totals in which a batch of B images counts B."""

    robust_accuracy: float
    ci95: tuple[float, float]
    clean_accuracy: float
    n: int
    robust: Tensor = field(repr=False)  # bool; for a randomised model, the share of fresh draws that were right
    x_adv: Tensor = field(repr=False)  # float32 NCHW on the CPU
    warnings: list[Finding]
    notes: list[Finding]
    forward_passes: int
    backward_passes: int
    seconds: float
    # With `queries` and a single attack, as in the records of `run`.
    median_queries: float | None = None
    query_curve: list[Json] | None = field(default=None, repr=False)
    queries_used: list[int | None] | None = field(default=None, repr=False)

    def _repr_html_(self) -> str:
        robust = percent(self.robust_accuracy, self.ci95)
        return figures_html(
            {"n": str(self.n), "clean %": percent(self.clean_accuracy), "robust %": robust}, self.warnings
        )


@public("model", "data", "attack", "eps")
def evaluate(options: Options) -> Result:
    """The robustness of `model` on all of `data`, with the adversarial examples.

    It runs on the model's own device unless given another, and leaves the model and the random state as they were.
    """
    given = name_list(options["attack"])
    if not given or not all(isinstance(attack, str | Attack) for attack in given):
        raise UserError(f"attack must be a name or an instance of rvbench.Attack. Names: {', '.join(attacks.names())}.")
    names = [attack for attack in given if isinstance(attack, str)]
    setup, subject = borrowed_subject(options | {"dataset": options["data"], "attack": names or None})
    if len(setup.threats) > 1:
        raise UserError("evaluate takes one radius; rvbench.run takes a list.")
    own = [NamedAttack(type(attack).__name__, attack) for attack in given if isinstance(attack, Attack)]
    cells = curves(subject, [*setup.methods.attacks, *own], setup.threats, kept=Keep.ALL)
    record = only_record(setup, subject, cells, lambda: with_certificates(with_worst_case(cells), setup.store))
    examples = Examples.of(cells)
    robust = torch.from_numpy(examples.outcomes.per_sample)
    return Result(
        robust_accuracy=record["robust_accuracy"],
        clean_accuracy=record["clean_accuracy"],
        n=record["n"],
        seconds=record["seconds"],
        ci95=(record["ci95"][0], record["ci95"][1]),
        robust=robust if examples.outcomes.draws > 1 else robust.bool(),
        x_adv=examples.points,
        warnings=findings_of(record["warnings"]),
        notes=[Finding(**note) for cell in cells for note in cell.record["notes"]],
        forward_passes=record["forward_passes"],
        backward_passes=record["backward_passes"],
        **{name: record.get(name) for name in ("median_queries", "query_curve", "queries_used")},
    )
