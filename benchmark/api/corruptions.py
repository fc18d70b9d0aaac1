from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from rvbench.api.keywords import public
from rvbench.api.measuring import measured
from rvbench.api.outputs import picture_path
from rvbench.catalogue.setup import Setup
from rvbench.catalogue.subjects import subjects_of
from rvbench.data.corruptions import Corruptions
from rvbench.evaluation.measures.corruptions import CorruptedAccuracy
from rvbench.evaluation.measures.per_image import PerImage, complete_records
from rvbench.options import Options
from rvbench.records.corruptions import with_means
from rvbench.records.schema import CorruptionRecord


@public("model", "folder")
def corruptions(options: Options) -> list[CorruptionRecord]:
    """The accuracy on CIFAR-10-C, CIFAR-100-C or ImageNet-C by kind and severity. A model's last record is its mean.

    All the images are used unless `n` is given. `dataset` is what a defense is trained on.
    """
    setup, sets = Setup(**options), Corruptions(Path(options["folder"]).expanduser())
    picture, subjects = picture_path(setup), subjects_of(setup, None, tested_on=sets.first)
    for subject in subjects:
        subject.conditions = replace(subject.conditions, dataset=sets.root.resolve().name)
    tasks = [
        PerImage(subject, CorruptedAccuracy(kind, severity), images)
        for subject in subjects
        for kind, severity, images in sets.versions_of(subject.conditions.images)
    ]

    def stored() -> Iterator[Any]:
        for group in complete_records(tasks):
            yield from with_means(group)

    records = measured(setup, subjects, tasks, stored)
    if picture:
        from rvbench.reports.measure_plots import plot_corruptions

        plot_corruptions(records, picture)
    return records
