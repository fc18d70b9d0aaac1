from typing import Any

from rvbench.catalogue import configure, defense_subject
from rvbench.commands.setup import Names, Radii, Setup, as_list, name_list, threats_of
from rvbench.core.errors import UserError
from rvbench.evaluation.transfer import members_of, run_transfer
from rvbench.profiles import TRANSFER_IMAGES
from rvbench.records.store import Record
from rvbench.records.summaries import public_fields


def transfer(
    ensemble: Names | None = None,
    attack: Names = ("fgsm", "pgd"),
    eps: Radii | None = None,
    *,
    model: Names | None = None,
    norm: str = "linf",
    **options: Any,
) -> list[Record]:
    """Transfer between the members of each ensemble, and between the given models, which count as one ensemble."""
    setup, threats, names, specs = Setup(**options), threats_of(eps, norm), name_list(ensemble), as_list(model)
    if not names and not specs:
        raise UserError("Nothing to evaluate. Give --ensemble NAME, or --model at least twice.")
    settings, attacks = configure(names, name_list(attack), setup.profile, setup.settings)
    weights = setup.defense_weights(names, specs)
    conditions, own = setup.conditions(TRANSFER_IMAGES), setup.own_models(specs)
    groups: list[tuple[str, list, Record]] = []
    for name in names:
        subject = defense_subject(
            name,
            setup.data,
            setup.profile,
            settings[name],
            setup.torch_device,
            train=not setup.no_train,
            weights=weights,
        )
        groups.append((name, members_of(subject), subject.changes))
    if own:
        groups.append((" + ".join(subject.name for subject in own), own if len(own) > 1 else members_of(own[0]), {}))
    return [
        public_fields(record)
        for name, members, changes in groups
        for record in run_transfer(name, members, attacks, threats, conditions, setup.store, changes)
    ]
