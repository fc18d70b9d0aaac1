import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from rvbench.api.keywords import Location, public
from rvbench.api.options import ModelOptions
from rvbench.api.pictures import picture_path
from rvbench.catalogue.setup import Methods, Models, Setup
from rvbench.catalogue.subjects import named_subjects
from rvbench.core.method import PROFILES
from rvbench.data.corruptions import Corruptions
from rvbench.data.images import Images
from rvbench.evaluation.corruptions import CorruptedAccuracy
from rvbench.evaluation.failures import PartlyFailed
from rvbench.evaluation.measures import Measure, Subject, run_measures
from rvbench.evaluation.prepared import Conditions
from rvbench.models.named import NamedModel
from rvbench.records.corruptions import with_means
from rvbench.records.naming import Naming
from rvbench.records.schema import CorruptionRecord
from rvbench.records.summaries import public_fields


@public
def corruptions(
    model: Models | None = None,
    folder: Location = ".",
    *,
    defense: Methods | None = None,
    plot: Location | None = None,
    **options: Unpack[ModelOptions],
) -> list[CorruptionRecord]:
    """The accuracy on CIFAR-10-C, CIFAR-100-C or ImageNet-C by kind and severity. A model's last record is its mean.

    All the images are used unless `n` is given. `dataset` is what a defense is trained on.
    """
    setup, sets = Setup(**options), Corruptions(Path(folder).expanduser())
    picture = picture_path("--plot", plot, setup)
    subjects = named_subjects(setup, defense, model, source=sets.first, default_n=dict.fromkeys(PROFILES, sys.maxsize))
    records = _measure(subjects, sets, setup)
    if picture:
        from rvbench.reports.measure_plots import plot_corruptions

        plot_corruptions(records, picture)
    return records


def _measure(subjects: Sequence[Subject], sets: Corruptions, setup: Setup) -> list[CorruptionRecord]:
    def plan(conditions: Conditions) -> list[tuple[Measure, Images]]:
        return [(CorruptedAccuracy(kind, level), each) for kind, level, each in sets.versions_of(conditions.images)]

    # The accuracy that a checkpoint records is not that of corrupted images.
    subjects = [
        (
            replace(named, recorded_accuracy=None) if isinstance(named, NamedModel) else named,
            replace(conditions, dataset=sets.root.resolve().name),
        )
        for named, conditions in subjects
    ]
    naming = Naming.of(setup.name, [named.name for named, _ in subjects])
    groups, failures = run_measures(subjects, plan, setup.store, setup.where)
    records = [
        record
        for group in groups
        for record in with_means(list(map(public_fields, naming.applied(group, setup.store))))
    ]
    if failures:
        raise PartlyFailed(failures, records)
    return records
