import math
from dataclasses import replace
from typing import Unpack

from rvbench.api.keywords import public
from rvbench.api.options import ModelOptions
from rvbench.attacks.pgd import PGD
from rvbench.catalogue.methods import configure, trained_defense
from rvbench.catalogue.setup import Names, Radii, Setup, as_list, name_list, threats_of
from rvbench.core.errors import UserError
from rvbench.core.norms import NORMS
from rvbench.core.threat import Threat
from rvbench.defaults import AUDIT_IMAGES
from rvbench.evaluation.cells import NamedAttack
from rvbench.evaluation.failures import PartlyFailed
from rvbench.evaluation.runner import Grid, run_grids
from rvbench.models.robustbench_zoo import with_published_figures
from rvbench.records.masking_checks import findings_across_radii
from rvbench.records.schema import RunRecord
from rvbench.records.store import Store
from rvbench.records.summaries import public_fields, remark, robust_outcomes

_ATTACKS = ("fgsm", "pgd", "window_search", "imitation", "cascade")
_LONG_PGD = NamedAttack("pgd_long", PGD(steps=100, step_size=0.1))
_FAR_PGD = NamedAttack("pgd", PGD(steps=40, step_size=0.1))


@public
def audit(
    defense: Names | None = None,
    eps: Radii | None = None,
    *,
    model: Names | None = None,
    norm: str = "linf",
    **options: Unpack[ModelOptions],
) -> list[RunRecord]:
    """Whether a figure can be believed. Records are as for `run`, and each `worst_case` has all findings."""
    setup, threats, names = Setup(**options), threats_of(eps, norm), name_list(defense)
    specs: list[str] = as_list(model)
    if not names and not specs:
        raise UserError("Nothing to audit. Give --defense NAME (see `rvbench list defenses`) or --model FILE.py:NAME.")
    settings, _ = configure(names, [], setup.profile, setup.settings)
    attacks = configure([], _ATTACKS, setup.profile, {})[1]
    attacks.insert(2, _LONG_PGD)
    weights = setup.defense_weights(names, specs)
    if names:
        setup.hold_out(weights)
    own = [setup.suited(named, AUDIT_IMAGES) for named in setup.own_models(specs, threats[0].norm)]
    models, device, train = [(each.model, each.conditions) for each in own], setup.torch_device, not setup.no_train
    for name in names:
        conditions = setup.conditions(AUDIT_IMAGES)
        named = trained_defense(name, setup.data, setup.profile, settings[name], device, train=train, weights=weights)
        models.append((named, conditions))
    records: list[RunRecord] = []
    for named, conditions in models:
        for threat in threats:
            grid = Grid([named], attacks, [threat], conditions)
            # Separate grids, since a list of radii could never rise; and not stored, being no figures of the model.
            far = [
                replace(grid, attacks=[_FAR_PGD], threats=[wider]) for wider in _wider(threat, conditions.images.shape)
            ]
            reports = [*run_grids([grid], setup.store, setup.where), *run_grids(far, Store(None), setup.where)]
            if failures := [failure for report in reports for failure in report.failures]:
                raise PartlyFailed(failures, records)
            runs, *far_runs = (report.records() for report in reports)
            ladder = [runs[1], *(run for (run,) in far_runs)]
            if len(ladder) > 2:
                signs = findings_across_radii({run["eps"]: robust_outcomes(run) for run in ladder})
                runs[-1]["warnings"] += map(remark, signs)
            records += map(public_fields, runs)
    return with_published_figures(records, [each.model for each in own])


def _wider(threat: Threat, shape: tuple[int, ...]) -> list[Threat]:
    """A radius at which any classifier should be falling, and one that reaches every image."""
    everything = NORMS[threat.norm].widest_eps(math.prod(shape))
    wide = min(max(4 * threat.eps, 0.4 * everything), (threat.eps + everything) / 2)
    return [Threat(threat.norm, eps) for eps in (wide, everything) if eps > threat.eps]
