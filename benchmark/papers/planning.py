"""What `reproduce --dry-run` lists. A job that several tables share is counted once."""

from collections.abc import Sequence
from dataclasses import replace

from rvbench.evaluation.forecast import forecast
from rvbench.papers.experiment import Measure
from rvbench.papers.measuring import detections, grid_of, grouped, job_label
from rvbench.papers.results import ENTRIES, entry_key
from rvbench.papers.workbench import Workbench
from rvbench.records.store import Record


def planned_records(bench: Workbench, jobs: Sequence[Measure]) -> list[Record]:
    """As `forecast` gives them. Transfers, figures and the fitting of detectors have no estimate."""
    jobs = list(dict.fromkeys(jobs))
    trained = [job for job in jobs if not job.detector and job.kind != "size"]
    keys = {job: bench.recipe(job).key for job in trained}
    # Stating a default, as one step of a sweep does, makes no other model.
    distinct = [same[0] for same in grouped(trained, lambda job: (keys[job], job.kind, job.eps, job.attack))]
    attacked = grouped((job for job in distinct if job.kind == "robust"), lambda job: (keys[job], job.eps))
    others = {keys[job]: job for job in distinct if job.kind != "robust"}.values()
    grids = [*(grid_of(bench, group) for group in attacked)]
    grids += [replace(grid_of(bench, [job]), attacks=[]) for job in others]
    records = forecast(grids, bench.setup(jobs[0]).store)
    cells = [record for record in records if record["job"] == "evaluate"]
    for record, job in zip(cells, (job for group in attacked for job in group), strict=True):
        record["defense"] = job_label(job)
    for record in records[: len(records) - len(cells)]:
        record["defense"] += f" on {record['dataset']}"
    rest = [job for job in jobs if job.kind not in ("robust", "detection") and (job in distinct or job not in keys)]
    return [*records, *_detections(bench, jobs), *(_unpriced(bench, job) for job in rest)]


def _detections(bench: Workbench, jobs: Sequence[Measure]) -> list[Record]:
    records: dict[tuple, Record] = {}
    for job, *_ in grouped((job for job in jobs if job.kind == "detection"), lambda job: job.strongest):
        for record in detections(bench, job, dry_run=True):
            # The classifier's training and the attacks that ignore detectors serve all of them.
            name = f"{job.defense} on {job.dataset}" if record["defense"] == job.defense else job_label(job)
            records[name, record["job"], record["attack"], record["eps"]] = record | {"defense": name}
    return list(records.values())


def _unpriced(bench: Workbench, job: Measure) -> Record:
    done = bench.setup(job).store.read(ENTRIES, entry_key(bench.paper, bench.scale, job)) is not None
    names = {"job": job.kind, "defense": job_label(job), **bench.conditions(job).fields()}
    threat = {"attack": job.attack, "norm": "linf", "eps": job.eps}
    work = {name: value if job.attack else None for name, value in threat.items()}
    return names | work | {"jobs": 1, "jobs_done": int(done), "estimated_seconds": 0.0 if done else None}
