from itertools import groupby
from pathlib import Path
from typing import Any, Literal, Unpack, overload

from rvbench.api.keywords import Location, public
from rvbench.api.options import ModelOptions
from rvbench.catalogue.methods import configure, pending_defense
from rvbench.catalogue.setup import Names, Radii, Setup, as_list, name_list, one_command, shared_conditions, threats_of
from rvbench.core.errors import UserError
from rvbench.data.imagenet import readable
from rvbench.defaults import DEFAULT_ATTACK, RUN_IMAGES
from rvbench.defenses import defenses
from rvbench.evaluation.dry_run import plan_work
from rvbench.evaluation.failures import Failure, PartlyFailed
from rvbench.evaluation.prepared import Conditions
from rvbench.evaluation.runner import Grid, Report, run_grids
from rvbench.evaluation.scheduler import PendingModel
from rvbench.models.named import NamedModel
from rvbench.models.robustbench_zoo import with_published_figures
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
    _check_outputs(plot, save_adv, show)
    failures, workers = [], setup.where

    def obtain(name: str, file: Path | None) -> NamedModel | PendingModel:
        device = setup.torch_device
        return pending_defense(
            name, setup.data, setup.profile, settings[name], device, train=not setup.no_train, weights=file
        )

    with one_command(dry_run):
        if names or sources:
            setup.hold_out(weights)
        conditions = setup.conditions(RUN_IMAGES) if names or sources else None
        own = [setup.suited(named, RUN_IMAGES) for named in setup.own_models(specs, threats[0].norm)]
        if (save_adv or show) and (len(names) + len(own), len(threats)) != (1, 1):
            raise UserError("--save-adv and --show take one model and one radius.")
        models: list[tuple[NamedModel | PendingModel, Conditions]] = [(each.model, each.conditions) for each in own]
        crafted_on, crafted_under = None, conditions
        if sources:
            crafted_on = obtain(sources[0], None)
        elif source:
            (named,) = Setup(dataset=setup.dataset).own_models([source], threats[0].norm)
            crafted_on, crafted_under, _ = setup.suited(named, RUN_IMAGES)
        for name in names:
            assert conditions
            try:
                models.append((obtain(name, weights), conditions))
            except UserError as error:
                failures.append(Failure(name, error))
    if crafted_on and crafted_under:
        shared_conditions([crafted_under, *(each for _, each in models)])
    grids = [
        Grid(
            [named for named, _ in alike], attacks, threats, alike[0][1], crafted_on, keep_points=bool(save_adv or show)
        )
        for alike in _by_images(models)
    ]
    if dry_run and failures:
        raise PartlyFailed(failures, [])
    if dry_run:
        return plan_work(grids, setup.store)
    reports = run_grids(grids, setup.store, workers)
    records = [public_fields(record) for report in reports for record in report.records()]
    records = with_published_figures(records, [each.model for each in own])
    if failures := [*failures, *(failure for report in reports for failure in report.failures)]:
        raise PartlyFailed(failures, records)
    _write_outputs(reports[0], records, (own[0] if own else setup.data).class_names, plot, save_adv, show)
    return records


def _by_images(models: list[tuple[Any, Conditions]]) -> list[list[tuple[Any, Conditions]]]:
    groups = groupby(models, lambda pair: (pair[1].dataset, pair[1].images.digest, pair[1].named_classes))
    return [list(alike) for _, alike in groups]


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
    class_names: list[str],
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

            show_examples(examples.gallery(), list(map(readable, class_names)), Path(show))
