from pathlib import Path
from typing import Any, Literal, Unpack, overload

from rvbench.api.keywords import Location, public
from rvbench.api.options import ModelOptions
from rvbench.catalogue.methods import configure, pending_defense
from rvbench.catalogue.setup import Names, Radii, Setup, as_list, name_list, threats_of
from rvbench.core.errors import UserError
from rvbench.defaults import DEFAULT_ATTACK, RUN_IMAGES
from rvbench.defenses import defenses
from rvbench.evaluation.dry_run import plan_work
from rvbench.evaluation.failures import Failure, PartlyFailed
from rvbench.evaluation.runner import Grid, Report, run_grids
from rvbench.evaluation.scheduler import PendingModel
from rvbench.models.named import NamedModel
from rvbench.records.schema import PlannedJob, RunRecord
from rvbench.records.summaries import public_fields


@overload
def run(
    defense: Names | None = None,
    attack: Names = DEFAULT_ATTACK,
    eps: Radii | None = None,
    *,
    model: Names | None = None,
    norm: str = "linf",
    source: str | None = None,
    plot: Location | None = None,
    save_adv: Location | None = None,
    show: Location | None = None,
    dry_run: Literal[False] = False,
    **options: Unpack[ModelOptions],
) -> list[RunRecord]: ...
@overload
def run(
    defense: Any = ..., attack: Any = ..., eps: Any = ..., *, dry_run: Literal[True], **options: Any
) -> list[PlannedJob]: ...
@public  # type: ignore[misc]  # the second overload takes any keywords
def run(
    defense: Names | None = None,
    attack: Names = DEFAULT_ATTACK,
    eps: Radii | None = None,
    *,
    model: Names | None = None,
    norm: str = "linf",
    source: str | None = None,
    plot: Location | None = None,
    save_adv: Location | None = None,
    show: Location | None = None,
    dry_run: bool = False,
    **options: Unpack[ModelOptions],
) -> list[RunRecord] | list[PlannedJob]:
    """Every defense and model under every attack and radius; the records that `rvbench run --json` prints.

    With `dry_run` the records describe the plan instead, and nothing is trained or attacked.
    """
    setup, threats = Setup(**options), threats_of(eps, norm)
    names, specs, attack_names = name_list(defense), as_list(model), name_list(attack)
    if not names and not specs:
        raise UserError(
            "Nothing to evaluate. Give --defense NAME (see `rvbench list defenses`) or --model FILE.py:NAME."
        )
    if not attack_names:
        raise UserError("No attack was given. See `rvbench list attacks`.")
    sources = [source] if source and (":" not in source or source in defenses.names()) else []
    settings, attacks = configure([*names, *sources], attack_names, setup.profile, setup.settings)
    weights = setup.defense_weights(names, specs)
    if names or sources:
        setup.hold_out(weights)
    conditions = setup.conditions(RUN_IMAGES)
    models: list[NamedModel | PendingModel] = [*setup.own_models(specs)]
    failures, workers = [], setup.where
    if (save_adv or show) and (len(names) + len(models), len(threats)) != (1, 1):
        raise UserError("--save-adv and --show take one model and one radius.")
    _check_outputs(plot, save_adv, show)

    def obtain(name: str, file: Path | None) -> NamedModel | PendingModel:
        device = setup.torch_device
        return pending_defense(
            name, setup.data, setup.profile, settings[name], device, train=not setup.no_train, weights=file
        )

    crafted_on = None if not source else obtain(source, None) if sources else Setup().own_models([source])[0]
    for name in names:
        try:
            models.append(obtain(name, weights))
        except UserError as error:
            failures.append(Failure(name, error))
    grid = Grid(models, attacks, threats, conditions, crafted_on, keep_points=bool(save_adv or show))
    if dry_run and failures:
        raise PartlyFailed(failures, [])
    if dry_run:
        return plan_work([grid], setup.store)
    (report,) = run_grids([grid], setup.store, workers)
    records = [public_fields(record) for record in report.records()]
    if failures or report.failures:
        raise PartlyFailed([*failures, *report.failures], records)
    _write_outputs(report, records, setup, plot, save_adv, show)
    return records


def _check_outputs(plot: Location | None, save_adv: Location | None, show: Location | None) -> None:
    pictures = (".png", ".pdf", ".svg")
    for flag, file, suffixes in (
        ("--plot", plot, pictures),
        ("--save-adv", save_adv, (".npz",)),
        ("--show", show, pictures),
    ):
        if file and Path(file).suffix.lower() not in suffixes:
            raise UserError(f"{flag} writes {' or '.join(suffixes)}, but the file is named {file}.")


def _write_outputs(
    report: Report,
    records: list[RunRecord],
    setup: Setup,
    plot: Location | None,
    save_adv: Location | None,
    show: Location | None,
) -> None:
    if plot:
        from rvbench.reports.plots import plot_curves

        plot_curves(records, Path(plot))
    if save_adv or show:
        from rvbench.evaluation.examples import Examples

        examples = Examples.of(report.groups[0])
        if save_adv:
            examples.save(Path(save_adv))
        if show:
            from rvbench.reports.plots import show_examples

            show_examples(examples.gallery(), setup.data.class_names, Path(show))
