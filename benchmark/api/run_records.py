"""From the finished cells of `run` to its records."""

from collections.abc import Sequence
from itertools import groupby

from rvbench.evaluation.runner import Grid, Report
from rvbench.records.breakdowns import by_class, union_run
from rvbench.records.certificates import with_certificates
from rvbench.records.schema import StoredRun
from rvbench.records.store import Store


def grid_records(
    grid: Grid, report: Report, store: Store, *, union: bool, class_names: Sequence[str] | None
) -> list[StoredRun]:
    """With `class_names`, each record has its figures by class. A union needs every one of its cells."""
    records = []
    for _, of_one_model in groupby(report.groups, lambda group: id(group[0].prepared)):
        groups = list(of_one_model)
        records += Report(groups).records()
        if union and all(cell.record for group in groups for cell in group):
            records.append(union_run([Report([group]).records()[-1] for group in groups]))
    if class_names is not None:
        labels = grid.conditions.images.labels.numpy()
        records = [{**record, **by_class(record, labels, class_names)} for record in records]
    return with_certificates(records, store)
