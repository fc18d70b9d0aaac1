from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rvbench.api.keywords import Location, findings_of, public
from rvbench.api.notebooks import figures_html
from rvbench.attacks import Attack, attacks
from rvbench.catalogue.methods import configure
from rvbench.catalogue.setup import Channels, as_list, split_commas, threats_of
from rvbench.catalogue.subjects import given_subject
from rvbench.core.errors import Finding, UserError
from rvbench.data.class_lists import Classes
from rvbench.defaults import DEFAULT_ATTACK
from rvbench.evaluation.cells import NamedAttack
from rvbench.evaluation.examples import Examples
from rvbench.evaluation.goals import Goal
from rvbench.evaluation.kept_points import Keep
from rvbench.evaluation.runner import run_grid
from rvbench.records.certificates import with_certificates
from rvbench.records.naming import Naming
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

    def _repr_html_(self) -> str:
        robust = percent(self.robust_accuracy, self.ci95)
        return figures_html(
            {"n": str(self.n), "clean %": percent(self.clean_accuracy), "robust %": robust}, self.warnings
        )


@public
def evaluate(
    model: Any,
    data: Any,
    attack: str | Attack | Sequence[str | Attack] = DEFAULT_ATTACK,
    eps: float | str | None = None,
    *,
    norm: str = "linf",
    n: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    profile: str = "",
    settings: Mapping[str, Any] | None = None,
    results: Location | None = None,
    data_dir: Location | None = None,
    resize: str | int | None = None,
    classes: Classes | None = None,
    mean: Channels | None = None,
    std: Channels | None = None,
    allow_low_accuracy: bool = False,
    eight_bit: bool = False,
    name: str | None = None,
) -> Result:
    """The robustness of `model` on `data`: (x, y) as tensors or arrays, a Dataset, a DataLoader, a name or a path.

    It runs on the model's own device unless given another, and leaves the model and the random state as they were.
    """
    threats = threats_of(eps, norm)
    if len(threats) > 1:
        raise UserError("evaluate takes one radius; rvbench.run takes a list.")
    if batch_size is not None and batch_size < 1:
        raise UserError(f"batch_size must be at least 1, not {batch_size}.")
    reading = {"dataset": data, "data_dir": data_dir, "resize": resize, "classes": classes, "mean": mean, "std": std}
    running = {"seed": seed, "device": device, "batch_size": batch_size, "profile": profile, "results": results}
    reading["allow_low_accuracy"] = allow_low_accuracy or not threats[0].eps  # 0 only asks for the clean accuracy
    setup, (named, conditions) = given_subject(model, n=n, **reading, **running)
    chosen = _named_attacks(split_commas(as_list(attack)), setup.profile, settings or {})
    conditions, store, naming = (
        conditions.with_goal(Goal(eight_bit=eight_bit)),
        setup.store,
        Naming.of(name, [named.name]),
    )
    report = run_grid([named], chosen, threats, conditions, store, keep=Keep.ALL)
    if report.failures:
        raise report.failures[0].error
    *_, record = records = naming.applied(with_certificates(report.records(), store), store)
    examples = Examples.of(report.groups[0])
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
        notes=[Finding(**note) for run in records for note in run["notes"]],
        forward_passes=record["forward_passes"],
        backward_passes=record["backward_passes"],
    )


def _named_attacks(given: list[Any], profile: str, settings: Mapping[str, Any]) -> list[NamedAttack]:
    if not given or not all(isinstance(attack, str | Attack) for attack in given):
        raise UserError(f"attack must be a name or an instance of rvbench.Attack. Names: {', '.join(attacks.names())}.")
    named = configure([], [name for name in given if isinstance(name, str)], profile, settings)[1]
    return named + [NamedAttack(type(attack).__name__, attack) for attack in given if isinstance(attack, Attack)]
