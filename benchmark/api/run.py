from collections.abc import Iterator, Sequence
from typing import Any

from rvbench.api.keywords import Planned, public
from rvbench.api.measuring import finished, measured
from rvbench.api.outputs import ExampleFiles, picture_path
from rvbench.api.submission import Submission
from rvbench.catalogue.series import Series
from rvbench.catalogue.setup import Setup
from rvbench.catalogue.source import source_for
from rvbench.catalogue.subjects import subjects_of
from rvbench.core.errors import UserError
from rvbench.evaluation.engine.models import Subject
from rvbench.evaluation.engine.task import Failure, PartlyFailed
from rvbench.evaluation.goals import ORDINARY
from rvbench.evaluation.measures.attack import Cell, by_threat, curves, with_worst_case
from rvbench.models.robustbench_zoo import with_published_figures
from rvbench.options import Options
from rvbench.records.breakdowns import by_class, union_run
from rvbench.records.certificates import with_certificates
from rvbench.records.checkpoints import with_best
from rvbench.records.schema import RunRecord


@public("defense", "attack", "eps")
def run(options: Options) -> list[RunRecord]:
    """Every defense and model under every attack and radius; the records that `rvbench run --json` prints."""
    setup = Setup(**options)
    if options["per_class"] and options["target"] is not None:
        raise UserError("--per-class divides up robust accuracy, which --target does not measure. Leave one out.")
    picture, files = picture_path(setup), ExampleFiles(setup)
    records = _of_series(setup, files) if setup.is_series else _of_subjects(setup, subjects_of(setup), files)
    if picture:
        from rvbench.reports.plots import plot_runs

        plot_runs(records, picture)
    return records


def _of_series(setup: Setup, files: ExampleFiles) -> list[Any]:
    """A checkpoint that fails, such as one that is still being written, does not stop the others."""
    series, records, plan, failures = Series(setup), [], [], []
    for turn in series.turns:
        subjects = []
        for file in turn:
            try:
                subjects.append(series.subject(file))
            except UserError as error:
                failures.append(Failure(file.name, error))
        try:
            records += _of_subjects(setup, subjects, files) if subjects else []
        except Planned as planned:
            plan += planned.plan
        except PartlyFailed as error:
            records += error.records
            failures += error.failures
    if plan and not failures:
        raise Planned(plan)
    return finished(with_best(records, series.epochs), failures)


def _of_subjects(setup: Setup, subjects: list[Subject], files: ExampleFiles) -> list[Any]:
    options = setup.options
    files.require_room(subjects)
    submission = Submission(setup, subjects) if options["robustbench"] else None
    source = source_for(setup, subjects)
    of_each = [curves(each, setup.methods.attacks, setup.threats, source=source, kept=files.kept) for each in subjects]

    def records() -> list[Any]:
        return with_certificates([record for cells in of_each for record in _records(cells, options)], setup.store)

    runs = measured(setup, subjects, [cell for cells in of_each for cell in cells], records)
    files.write(of_each[0])
    if submission:
        submission.write(runs)
    return with_published_figures(runs, [each.model.named for each in subjects]) if setup.goal == ORDINARY else runs


def _records(cells: Sequence[Cell], options: Options) -> Iterator[Any]:
    """Of one model. A union needs every one of its cells."""
    groups, subject = list(map(with_worst_case, by_threat(cells))), cells[0].subject
    if options["threat"] is not None and len(groups) > 1 and all(cell.record for cell in cells):
        groups.append([union_run([group[-1] for group in groups])])
    labels = subject.conditions.images.labels.numpy()
    source: Any = {"source": cells[0].source and str(cells[0].source)}  # also of a worst case
    for record in (record | source for group in groups for record in group):
        yield {**record, **by_class(record, labels, subject.class_names)} if options["per_class"] else record
