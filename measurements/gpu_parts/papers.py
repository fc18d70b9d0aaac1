"""Each paper's own method, trained and put through the cells that the profile `gpu` plans."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import rvbench
from gpu_parts.job import Job
from gpu_parts.schedule import planned_epochs
from rvbench.api.reproduce import run_exhibits
from rvbench.catalogue.setup import Setup
from rvbench.defenses.weight_files import read_weights
from rvbench.papers.cells import CellSpec
from rvbench.papers.experiment import load_papers
from rvbench.reproduction.paper_run import PaperRun

DATASETS = "cifar10", "fashion-mnist"


def masked_ensemble(job: Job) -> None:
    """Only pre-training moves the encoders, so it is cut last."""
    settings = "guide_epochs", "detector_epochs", "pretrain_epochs", "finetune_epochs"
    least = {"detector_epochs": 5, "finetune_epochs": 10, "pretrain_epochs": 50}
    _reproduce(job, "mae", "cifar10", ["mae_ens"], planned_epochs(job, "cifar10", ["mae_ens"], settings, least, 0.3))


def acn(job: Job, dataset: str) -> None:
    """The rate is constant, so a shorter training is the start of the paper's own."""
    names = ["acn", "vanilla"]
    _reproduce(job, "acn", dataset, names, planned_epochs(job, dataset, names, ["epochs"], {}, 0.25))


def _reproduce(job: Job, name: str, dataset: str, defenses: list[str], epochs: dict[str, int]) -> None:
    for defense in defenses:
        data: dict[str, Any] = {"dataset": job.setup(dataset).dataset_text, "data_dir": job.data_dir}
        (trained,) = rvbench.train(defense, profile=job.profile, settings=epochs, **data)
        history = read_weights(Path(trained["weights"]))[1]["history"]
        last_epochs = list({entry["stage"]: entry for entry in history}.values())
        job.note(**{defense: {"training_seconds": trained["seconds"], "last_epochs": last_epochs}})
    (paper,) = load_papers(name)
    rules = [*paper.plans["gpu"].leaves_out, {"dataset": [other for other in DATASETS if other != dataset]}]
    scale = paper.scale(job.profile, 4 if job.is_toy else None, epochs)
    paper_run = PaperRun(paper, scale, {"data_dir": job.data_dir, "results": job.results})
    steps, done = [], set[CellSpec]()
    for later in ([{"attack": ["autoattack"]}], []):  # it can take minutes, which must not cost the other figures
        plans = {job.profile: replace(paper.plans[job.profile], leaves_out=[*rules, *later])}
        for exhibit in (replace(each, plans=plans) for each in paper.exhibits.values()):
            if not done.issuperset(exhibit.jobs(scale)):
                steps.append((paper_run, exhibit))
                done.update(exhibit.jobs(scale))
    run_exhibits(steps, Setup(results=job.results).engine())
