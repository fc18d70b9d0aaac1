from rvbench.api.keywords import public
from rvbench.api.measuring import measured
from rvbench.api.outputs import picture_path
from rvbench.catalogue.setup import Setup
from rvbench.catalogue.subjects import shared_conditions, subjects_of
from rvbench.core.errors import UserError
from rvbench.defaults import TRANSFER_IMAGES
from rvbench.evaluation.measures.transfer import Members, Transfer
from rvbench.options import Options
from rvbench.records.schema import TransferRecord


@public("ensemble", "attack", "eps")
def transfer(options: Options) -> list[TransferRecord]:
    """Transfer between the members of each ensemble, and between the given models, which count as one ensemble."""
    setup = Setup(**options | {"defense": options["ensemble"]})
    if not setup.defenses and not setup.models:
        raise UserError("Nothing to evaluate. Give --ensemble NAME, or --model at least twice.")
    picture, subjects = picture_path(setup), subjects_of(setup, TRANSFER_IMAGES)
    own = subjects[: len(subjects) - len(setup.defenses)]
    groups = filter(None, [*([each] for each in subjects[len(own) :]), own])
    ensembles = [Members([each.model for each in group], shared_conditions(group)) for group in groups]
    attacks, threats = setup.methods.attacks, setup.threats
    tasks = [Transfer(members, attack, threat) for members in ensembles for threat in threats for attack in attacks]
    records = measured(setup, subjects, tasks, lambda: [task.record for task in tasks if task.record])
    if picture:
        from rvbench.reports.transfer_plots import plot_transfers

        plot_transfers(records, picture, success_rate=options["success_rate"])
    return records
