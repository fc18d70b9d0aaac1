"""How many epochs fit in the time."""

from collections.abc import Mapping, Sequence

from gpu_parts.job import Job
from rvbench.catalogue.methods import recipe_for

SPARE = 0.15  # of the time for training; it goes to validation, checkpoints and the error of the timing


def shortened(
    full: Mapping[str, int], least: Mapping[str, int], cost: Mapping[str, float], seconds: float
) -> dict[str, int]:
    """Epochs by stage that take at most `seconds`, or else one each.

    The stages of `least` are cut in its order, each as far as its entry. If that is not enough, all are cut alike.
    """
    epochs = dict(full)

    def total() -> float:
        return sum(count * cost[name] for name, count in epochs.items())

    for name, floor in least.items():
        fitting = int(epochs[name] - (total() - seconds) / cost[name])
        epochs[name] = min(epochs[name], max(floor, fitting))
    share = min(1, seconds / total())
    return {name: max(1, int(share * count)) for name, count in epochs.items()}


def planned_epochs(
    job: Job, dataset: str, names: Sequence[str], settings: Sequence[str], least: Mapping[str, int], reserve: float
) -> dict[str, int]:
    """For the defenses `names`, which get the same epochs. `settings` are those of their stages, in order.

    `reserve` is the share of the part's time that is kept for attacks.
    """
    kept = reserve * job.seconds_left
    known = job.notes.get("epochs", {}) | {name: job.epochs[name] for name in settings if name in job.epochs}
    if known.keys() < set(settings):
        full, cost = {}, dict.fromkeys(settings, 0.0)
        for name in names:
            trainer = recipe_for(name, job.setup(dataset).data, job.profile, {}).trainer(job.device)
            for setting, stage in zip(settings, trainer.stages, strict=True):
                with trainer.stepping(stage) as take:
                    cost[setting] += trainer.seconds_per_image(take, 10) * len(trainer.context.training)
                full[setting] = 1 if job.is_toy else stage.epochs
        free = {name: count for name, count in full.items() if name not in known}
        seconds = (1 - SPARE) * (job.seconds_left - kept) - sum(count * cost[name] for name, count in known.items())
        known |= shortened(free, {name: least[name] for name in least if name in free}, cost, seconds)
    job.note(epochs=known)
    return known
