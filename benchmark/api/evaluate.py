from dataclasses import dataclass, field

import torch
from torch import Tensor

from rvbench.api.keywords import public
from rvbench.api.measuring import only_record
from rvbench.api.notebooks import OneResult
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
class Result(OneResult):
    """Under several attacks, each sample's worst case. Passes are totals in which a batch of B images counts B."""

    robust_accuracy: float
    ci95: tuple[float, float]
    robust: Tensor = field(repr=False)  # bool; for a randomised model, the share of fresh draws that were right
    x_adv: Tensor = field(repr=False)  # float32 NCHW on the CPU
    notes: list[Finding]
    forward_passes: int
    backward_passes: int
    # With `queries` and a single attack, as in the records of `run`.
    median_queries: float | None = None
    query_curve: list[Json] | None = field(default=None, repr=False)
    queries_used: list[int | None] | None = field(default=None, repr=False)

    def _repr_html_(self) -> str:
        return self._html("robust %", percent(self.robust_accuracy, self.ci95))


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
    return Result.of(
        record,
        ci95=tuple(record["ci95"]),
        robust=robust if examples.outcomes.draws > 1 else robust.bool(),
        x_adv=examples.points,
        notes=[Finding(**note) for cell in cells for note in cell.record["notes"]],
    )
