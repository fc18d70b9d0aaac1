"""What `reproduce --dry-run` lists. A job that several tables share is counted once."""

from collections.abc import Sequence
from dataclasses import replace

from rvbench.evaluation.dry_run import plan_work, planned_job
from rvbench.papers.cells import CellSpec
from rvbench.papers.results import ENTRIES, entry_key
from rvbench.records.schema import PlannedJob
from rvbench.reproduction.paper_run import PaperRun
from rvbench.reproduction.table_runner import detections, grid_key, grid_of, grouped, job_label


def planned_records(paper_run: PaperRun, jobs: Sequence[CellSpec]) -> list[PlannedJob]:
    """As `plan_work` gives them. Transfers, figures and the fitting of detectors have no estimate."""
    jobs = list(dict.fromkeys(jobs))
    trained = [job for job in jobs if not job.detector and job.kind != "size"]
    keys = {job: paper_run.recipe(job).key for job in trained}

    def grid(job: CellSpec) -> tuple:
        return keys[job], grid_key(paper_run, job)

    # Stating a default, as one step of a sweep does, makes no other model.
    distinct = [same[0] for same in grouped(trained, lambda job: (grid(job), job.attack))]
    attacked = grouped((job for job in distinct if job.kind == "robust"), grid)
    others = {keys[job]: job for job in distinct if job.kind != "robust"}.values()
    grids = [*(grid_of(paper_run, group) for group in attacked)]
    grids += [replace(grid_of(paper_run, [job]), attacks=[]) for job in others]
    records = plan_work(grids, paper_run.setup(jobs[0]).store)
    cells = [record for record in records if record["job"] == "evaluate"]
    for record, job in zip(cells, (job for group in attacked for job in group), strict=True):
        record["defense"] = job_label(job)
    for record in records[: len(records) - len(cells)]:
        record["defense"] += f" on {record['dataset']}"
    rest = [job for job in jobs if job.kind not in ("robust", "detection") and (job in distinct or job not in keys)]
    return [*records, *_detections(paper_run, jobs), *(_unpriced(paper_run, job) for job in rest)]


def _detections(paper_run: PaperRun, jobs: Sequence[CellSpec]) -> list[PlannedJob]:
    records: dict[tuple, PlannedJob] = {}
    for job, *_ in grouped((job for job in jobs if job.kind == "detection"), lambda job: job.strongest):
        for record in detections(paper_run, job, dry_run=True):
            # The classifier's training and the attacks that ignore detectors serve all of them.
            name = f"{job.defense} on {job.dataset}" if record["defense"] == job.defense else job_label(job)
            records[name, record["job"], record["attack"], record["eps"]] = record | {"defense": name}
    return list(records.values())


def _unpriced(paper_run: PaperRun, job: CellSpec) -> PlannedJob:
    done = paper_run.setup(job).store.read(ENTRIES, entry_key(paper_run.paper, paper_run.scale, job)) is not None
    record = planned_job(job.kind, job_label(job), paper_run.conditions(job), 1, int(done), 0.0 if done else None)
    return record | {"attack": job.attack, "norm": "linf", "eps": job.eps} if job.attack else record
