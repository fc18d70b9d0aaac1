from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rvbench.api.keywords import Location, public, with_keywords
from rvbench.attacks import Attack, attacks
from rvbench.catalogue.inputs import Inputs
from rvbench.catalogue.methods import configure
from rvbench.catalogue.setup import Channels, as_list, channel_values, split_commas, threats_of
from rvbench.core.devices import pick_device
from rvbench.core.errors import Finding, UserError
from rvbench.core.progress import say
from rvbench.data.class_lists import Classes
from rvbench.defaults import DEFAULT_ATTACK
from rvbench.evaluation.cells import NamedAttack
from rvbench.evaluation.examples import Examples
from rvbench.evaluation.prepared import Conditions
from rvbench.evaluation.runner import run_grid
from rvbench.models.named import NamedModel, as_module, tensors_of
from rvbench.models.normalization import normalized, user_normalization
from rvbench.records.store import Store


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
    profile: str = "small",
    settings: Mapping[str, Any] | None = None,
    results: Location | None = None,
    data_dir: Location | None = None,
    resize: str | int | None = None,
    classes: Classes | None = None,
    mean: Channels | None = None,
    std: Channels | None = None,
) -> Result:
    """The robustness of `model` on `data`: (x, y) as tensors or arrays, a Dataset, a DataLoader, a name or a path.

    It runs on the model's own device unless given another, and leaves the model and the random state as they were.
    """
    threats, module = threats_of(eps, norm), as_module(model)
    if len(threats) > 1:
        raise UserError("evaluate takes one radius; rvbench.run takes a list.")
    if batch_size is not None and batch_size < 1:
        raise UserError(f"batch_size must be at least 1, not {batch_size}.")
    chosen = _named_attacks(split_commas(as_list(attack)), profile, settings or {})
    with torch.inference_mode(False):
        on_device = pick_device(device or next((tensor.device for tensor in tensors_of(module)), "cpu"))
        if normalize := user_normalization(channel_values("--mean", mean), channel_values("--std", std)):
            module = normalized(module, normalize.to(next((tensor.device for tensor in tensors_of(module)), "cpu")))
        inputs = Inputs(source=data, data_dir=data_dir, resize=resize, classes=classes, n=n)
        named, dataset = inputs.suited_to(NamedModel(type(model).__name__, module), on_device)
        say(dataset.summary())
        conditions = Conditions(
            images=dataset.test.first(len(dataset.test) if n is None else n),
            dataset="data",
            profile=profile,
            seed=seed,
            device=on_device,
            named_classes=dataset.named_classes,
            batch_size=batch_size,
        )
        store = Store(Path(results).expanduser() if results else None)
        report = run_grid([named], chosen, threats, conditions, store, keep_points=True)
        if report.failures:
            raise report.failures[0].error
        *_, record = records = report.records()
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
        warnings=[Finding(warning["code"], with_keywords(warning["message"])) for warning in record["warnings"]],
        notes=[Finding(**note) for run in records for note in run["notes"]],
        forward_passes=record["forward_passes"],
        backward_passes=record["backward_passes"],
    )


def _named_attacks(given: list[Any], profile: str, settings: Mapping[str, Any]) -> list[NamedAttack]:
    if not given or not all(isinstance(attack, str | Attack) for attack in given):
        raise UserError(f"attack must be a name or an instance of rvbench.Attack. Names: {', '.join(attacks.names())}.")
    named = configure([], [name for name in given if isinstance(name, str)], profile, settings)[1]
    return named + [NamedAttack(type(attack).__name__, attack) for attack in given if isinstance(attack, Attack)]
