from typing import Unpack

from rvbench.api.keywords import Location, public
from rvbench.api.options import ModelOptions
from rvbench.api.pictures import picture_path
from rvbench.catalogue.methods import configure, trained_defense
from rvbench.catalogue.setup import Methods, Models, Radii, Setup, as_list, name_list, threats_of
from rvbench.core.errors import UserError
from rvbench.core.norms import NORMS
from rvbench.defaults import AUDIT_IMAGES
from rvbench.evaluation.audit import Audit
from rvbench.evaluation.failures import Failure, PartlyFailed
from rvbench.models.robustbench_zoo import with_published_figures
from rvbench.records.certificates import with_certificates
from rvbench.records.naming import Naming
from rvbench.records.schema import RunRecord
from rvbench.records.summaries import public_fields

_ATTACKS = ("fgsm", "pgd", "window_search", "imitation", "cascade", "mora")


@public
def audit(
    defense: Methods | None = None,
    eps: Radii | None = None,
    *,
    model: Models | None = None,
    norm: str = "linf",
    nearest: int = 8,
    plot: Location | None = None,
    **options: Unpack[ModelOptions],
) -> list[RunRecord]:
    """Whether a figure can be believed. Records are as for `run`, and each `worst_case` has all findings.

    AutoAttack runs on as many survivors as `nearest` says: those that came nearest to falling.
    """
    setup, given, specs = Setup(**options), name_list(defense), as_list(model)
    settings, threats = configure(given, [], setup.profile, setup.settings)[0], threats_of(eps, norm)
    if not given and not specs:
        raise UserError("Nothing to audit. Give --defense NAME (see `rvbench list defenses`) or --model FILE.py:NAME.")
    if NORMS[threats[0].norm].is_sparse:
        raise UserError(f"The audit works in linf and l2, not in {threats[0].norm}. Audit the model in one of those.")
    if nearest < 0:
        raise UserError(f"--nearest is a number of images, so it cannot be {nearest}.")
    picture = picture_path("--plot", plot, setup)
    *attacks, mora = configure([], _ATTACKS, setup.profile, {})[1]
    weights = setup.defense_weights(given, specs)
    if given:
        setup.hold_out(weights)
    own = [setup.suited(named, AUDIT_IMAGES) for named in setup.own_models(specs, threats[0].norm)]
    naming = Naming.of(setup.name, [*(each.model.name for each in own), *settings])
    models, device, train = [(each.model, each.conditions) for each in own], setup.torch_device, not setup.no_train
    for name, values in settings.items():
        conditions = setup.conditions(AUDIT_IMAGES)
        named = trained_defense(name, setup.data, setup.profile, values, device, train=train, weights=weights)
        models.append((named, conditions))
    records: list[RunRecord] = []
    failures: list[Failure] = []
    for named, conditions in models:
        for threat in threats:
            runs, failed = Audit(attacks, mora, nearest, setup.store, setup.where).run(named, conditions, threat)
            records += map(public_fields, naming.applied(with_certificates(runs, setup.store), setup.store))
            failures += failed
    if failures:
        raise PartlyFailed(failures, records)
    if picture:
        from rvbench.reports.plots import plot_run_bars

        plot_run_bars(records, picture)
    return with_published_figures(records, [each.model for each in own])
