from typing import Unpack

from rvbench.api.keywords import Location, public
from rvbench.api.options import ModelOptions
from rvbench.api.pictures import picture_path
from rvbench.catalogue.methods import configure, pending_defense
from rvbench.catalogue.setup import Methods, Models, Radii, Setup, as_list, name_list, shared_conditions, threats_of
from rvbench.core.errors import UserError
from rvbench.defaults import TRANSFER_IMAGES
from rvbench.evaluation.failures import PartlyFailed
from rvbench.evaluation.scheduler import PendingModel, Scheduler
from rvbench.evaluation.transfer import Transfer
from rvbench.models.named import NamedModel
from rvbench.records.naming import Naming
from rvbench.records.schema import TransferRecord
from rvbench.records.summaries import public_fields


@public
def transfer(
    ensemble: Methods | None = None,
    attack: Methods = ("fgsm", "pgd"),
    eps: Radii | None = None,
    *,
    model: Models | None = None,
    norm: str = "linf",
    plot: Location | None = None,
    success_rate: bool = False,
    **options: Unpack[ModelOptions],
) -> list[TransferRecord]:
    """Transfer between the members of each ensemble, and between the given models, which count as one ensemble.

    With `success_rate`, the plot shows how often the attack succeeds, in place of the accuracy. Records have both.
    """
    setup, threats, given, specs = Setup(**options), threats_of(eps, norm), name_list(ensemble), as_list(model)
    if not given and not specs:
        raise UserError("Nothing to evaluate. Give --ensemble NAME, or --model at least twice.")
    settings, attacks = configure(given, name_list(attack), setup.profile, setup.settings)
    names, picture = list(settings), picture_path("--plot", plot, setup)
    weights = setup.defense_weights(names, specs)
    if names:
        setup.hold_out(weights)
    suited = [setup.suited(named, TRANSFER_IMAGES) for named in setup.own_models(specs, threats[0].norm)]
    own, conditions = [each.model for each in suited], [setup.conditions(TRANSFER_IMAGES) for _ in names]
    naming = Naming.of(setup.name, [*(named.name for named in own), *names])
    device, train = setup.torch_device, not setup.no_train
    ensembles: list[NamedModel | PendingModel | list[NamedModel]] = [
        pending_defense(name, setup.data, setup.profile, settings[name], device, train=train, weights=weights)
        for name in names
    ]
    if own:
        ensembles.append(own if len(own) > 1 else own[0])
        conditions.append(shared_conditions([each.conditions for each in suited]))
    with Scheduler(setup.store, setup.where) as scheduler:
        reports = [
            Transfer(each, attacks, threats, under).add_to(scheduler)
            for each, under in zip(ensembles, conditions, strict=True)
        ]
        scheduler.run()
    records = [public_fields(each) for report in reports for each in naming.applied(report.records(), setup.store)]
    if failures := [failure for report in reports for failure in report.failures]:
        raise PartlyFailed(failures, records)
    if picture:
        from rvbench.reports.transfer_plots import plot_transfers

        plot_transfers(records, picture, success_rate=success_rate)
    return records
