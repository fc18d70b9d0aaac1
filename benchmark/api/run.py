from itertools import groupby
from pathlib import Path
from typing import Any, Literal, Unpack, overload

from rvbench.api.keywords import Location, public
from rvbench.api.options import ModelOptions
from rvbench.api.run_outputs import Outputs
from rvbench.api.run_records import grid_records
from rvbench.catalogue.methods import configure, pending_defense
from rvbench.catalogue.plugins import registered_names
from rvbench.catalogue.setup import (
    Methods,
    Models,
    Names,
    Radii,
    Setup,
    Suited,
    as_list,
    listed_threats,
    name_list,
    one_command,
    shared_conditions,
    threats_of,
)
from rvbench.catalogue.source import own_source, refuse_guessing
from rvbench.core.errors import UserError
from rvbench.core.threat import Threat
from rvbench.data.imagenet import readable
from rvbench.defaults import DEFAULT_ATTACK, RUN_IMAGES
from rvbench.defenses import defenses
from rvbench.evaluation.dry_run import plan_work
from rvbench.evaluation.failures import Failure, PartlyFailed
from rvbench.evaluation.goals import ORDINARY, Goal
from rvbench.evaluation.prepared import Conditions
from rvbench.evaluation.runner import Grid, run_grids
from rvbench.evaluation.scheduler import PendingModel
from rvbench.models.named import NamedModel
from rvbench.models.robustbench_zoo import with_published_figures
from rvbench.records.naming import Naming
from rvbench.records.schema import PlannedJob, RunRecord, TargetedRecord, UnionRecord
from rvbench.records.summaries import public_fields


@overload
def run(
    defense: Methods | None = None,
    attack: Methods = DEFAULT_ATTACK,
    eps: Radii | None = None,
    *,
    model: Models | None = None,
    norm: str = "linf",
    source: str | None = None,
    source_weights: Location | None = None,
    plot: Location | None = None,
    save_adv: Location | None = None,
    show: Location | None = None,
    threat: None = None,
    target: None = None,
    eight_bit: bool = False,
    per_class: bool = False,
    dry_run: Literal[False] = False,
    **options: Unpack[ModelOptions],
) -> list[RunRecord]: ...
@overload
def run(
    defense: Any = ..., attack: Any = ..., eps: Any = ..., *, dry_run: Literal[True], **options: Any
) -> list[PlannedJob]: ...
@overload
def run(
    defense: Any = ..., attack: Any = ..., eps: Any = ..., *, target: str | int, **options: Any
) -> list[TargetedRecord]: ...
@overload
def run(defense: Any = ..., attack: Any = ..., *, threat: Names, **options: Any) -> list[RunRecord | UnionRecord]: ...
@public  # type: ignore[misc]  # the later overloads take any keywords
def run(
    defense: Methods | None = None,
    attack: Methods = DEFAULT_ATTACK,
    eps: Radii | None = None,
    *,
    model: Models | None = None,
    norm: str = "linf",
    source: str | None = None,
    source_weights: Location | None = None,
    plot: Location | None = None,
    save_adv: Location | None = None,
    show: Location | None = None,
    threat: Names | None = None,
    target: str | int | None = None,
    eight_bit: bool = False,
    per_class: bool = False,
    dry_run: bool = False,
    **options: Unpack[ModelOptions],
) -> list[Any]:
    """Every defense and model under every attack and radius; the records that `rvbench run --json` prints.

    With `dry_run` the records describe the plan instead, and nothing is trained or attacked.
    """
    setup, threats, goal = Setup(**options), _threats(threat, eps, norm), Goal.parse(target, eight_bit)
    setup.allow_low_accuracy |= not any(each.eps for each in threats)  # 0 only asks for the clean accuracy
    union = threat is not None and len(threats) > 1
    if per_class and target is not None:
        raise UserError("--per-class divides up robust accuracy, which --target does not measure. Leave one out.")
    given, specs, given_attacks = name_list(defense), as_list(model), name_list(attack)
    if not given and not specs:
        raise UserError(
            "Nothing to evaluate. Give --defense NAME (see `rvbench list defenses`) or --model FILE.py:NAME."
        )
    if not given_attacks:
        raise UserError("No attack was given. See `rvbench list attacks`.")
    if source_weights and not source:
        raise UserError("--source-weights is for --source. Give that too, or leave it out.")
    source_file = Path(source_weights).expanduser() if source_weights else None
    sources = [source] if source and (":" not in source or source in defenses.names()) else []
    settings, attacks = configure([*given, *sources], given_attacks, setup.profile, setup.settings)
    names = list(dict.fromkeys(registered_names(defenses, given)))
    weights = setup.defense_weights(names, specs)
    outputs = Outputs(plot, save_adv, show, goal, setup)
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
        naming = Naming.of(setup.name, [*(each.model.name for each in own), *names])
        if outputs.keep and (len(names) + len(own), len(threats)) != (1, 1):
            raise UserError("--save-adv and --show take one model and one radius.")
        models: list[tuple[NamedModel | PendingModel, Conditions]] = [(each.model, each.conditions) for each in own]
        crafted_on, crafted_under, users_source = None, conditions, None
        if sources:
            crafted_on = obtain(sources[0], source_file)
        elif source:
            users_source = own_source(setup, source, source_file, specs, threats[0].norm)
            crafted_on, crafted_under, _ = users_source
        for name in names:
            assert conditions
            try:
                models.append((obtain(name, weights), conditions))
            except UserError as error:
                failures.append(Failure(name, error))
    if crafted_on and crafted_under:
        shared_conditions([crafted_under, *(each for _, each in models)])
    if users_source:
        refuse_guessing(users_source)
    grids = [
        Grid(
            [named for named, _ in alike],
            attacks,
            threats,
            alike[0][1].with_goal(goal),
            crafted_on,
            outputs.keep,
        )
        for alike in _by_images(models)
    ]
    for grid in grids:
        outputs.require_room(grid.conditions.images, _class_names(grid, own, setup))
    if dry_run and failures:
        raise PartlyFailed(failures, [])
    if dry_run:
        return plan_work(grids, setup.store)
    reports = run_grids(grids, setup.store, workers)
    records: list[RunRecord] = []
    for grid, report in zip(grids, reports, strict=True):
        classes = _class_names(grid, own, setup) if per_class else None
        finished = grid_records(grid, report, setup.store, union=union, class_names=classes)
        records += map(public_fields, naming.applied(finished, setup.store))
    if goal == ORDINARY:
        records = with_published_figures(records, [each.model for each in own])
    if failures := [*failures, *(failure for report in reports for failure in report.failures)]:
        raise PartlyFailed(failures, records)
    outputs.write(reports[0], records, _class_names(grids[0], own, setup))
    return records


def _class_names(grid: Grid, own: list[Suited], setup: Setup) -> list[str]:
    suited = next((each for each in own if each.model is grid.models[0]), None)
    return list(map(readable, (suited or setup.data).class_names))


def _by_images(models: list[tuple[Any, Conditions]]) -> list[list[tuple[Any, Conditions]]]:
    groups = groupby(models, lambda pair: (pair[1].dataset, pair[1].images.digest, pair[1].named_classes))
    return [list(alike) for _, alike in groups]


def _threats(threat: Names | None, eps: Radii | None, norm: str) -> list[Threat]:
    if threat is None:
        return threats_of(eps, norm)
    if eps is not None or norm != "linf":
        raise UserError("--threat gives both the norms and the radii. Leave out --norm and --eps.")
    return listed_threats(threat)
