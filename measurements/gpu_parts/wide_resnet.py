"""cascade on a WideResNet-28-10 that is trained on the spot, beside rvbench's autoattack and plain pyautoattack.

Each time is by the wall clock, from a model on the device and images in memory to the verdicts. rvbench's times include
its inspection of the model, and its scoring of clean and attacked images in float32.
"""

import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from gpu_parts.job import Job
from gpu_parts.schedule import planned_epochs
from rvbench.catalogue.methods import named_attack, named_defense, recipe_for
from rvbench.catalogue.setup import Setup
from rvbench.core.precision import true_float32
from rvbench.core.threat import Threat
from rvbench.defenses.recipes import obtain
from rvbench.evaluation.engine.loop import Engine
from rvbench.evaluation.engine.models import Model, Subject
from rvbench.evaluation.measures.attack import Cell
from rvbench.models.named import NamedModel
from rvbench.records.store import Store
from rvbench.records.summaries import robust_outcomes

THREAT = Threat("linf", 8 / 255)
RIVAL_COST = 300  # of both AutoAttacks together for an image, in units of cascade's; it only sizes their sample


def wide_resnet(job: Job) -> None:
    setup, epochs = job.setup("cifar10"), planned_epochs(job, "cifar10", ["fat"], ["epochs"], {}, 0.6)
    named = named_defense(
        obtain(recipe_for("fat", setup.data, job.profile, epochs), job.device), setup.data, job.profile
    )
    named.model.to(job.device)
    count = 16 if job.is_toy else len(setup.data.test)
    if "cascade" not in job.notes:
        job.note(cascade=_ours(job, setup, named, "cascade", count))
    fitting = int(job.seconds_left * count / RIVAL_COST / job.notes["cascade"]["seconds"])
    few = job.notes.get("rival_images") or job.rival_images or (1 if job.is_toy else min(count, max(50, fitting)))
    if "pyautoattack" not in job.notes:
        job.note(rival_images=few, pyautoattack=_theirs(job, setup, named, few))
    if "autoattack" not in job.notes:
        job.note(autoattack=_ours(job, setup, named, "autoattack", few))
    if "profile" not in job.notes:
        job.note(profile=_profile(job, setup, named, count // 4))


def _figures(robust: np.ndarray, seconds: float) -> dict[str, Any]:
    """`left` has a 1 for each image that is left robust."""
    left = "".join(map(str, robust.astype(int)))
    return {"n": len(robust), "robust": int(robust.sum()), "seconds": round(seconds, 2), "left": left}


def _ours(job: Job, setup: Setup, named: NamedModel, attack: str, count: int, *, keep: bool = True) -> dict[str, Any]:
    """In an empty store, so that nothing is answered from an earlier run."""
    subject = Subject(Model.of(named), setup.conditions({job.profile: count}))
    cell = Cell(subject, named_attack(attack, job.profile), THREAT)
    with TemporaryDirectory() as folder:
        started = time.perf_counter()
        failures = Engine(Store(Path(folder))).run([cell])
        seconds = time.perf_counter() - started
        if failures:
            raise failures[0].error
        if keep:
            shutil.copytree(Path(folder, "runs"), job.results / "runs", dirs_exist_ok=True)
    record = cell.record
    passes = {"forward_passes": record["forward_passes"], "backward_passes": record["backward_passes"]}
    return passes | _figures(robust_outcomes(record).per_sample, seconds)


def _theirs(job: Job, setup: Setup, named: NamedModel, count: int) -> dict[str, Any]:
    """With the library's and torch's default settings. Its points are then scored like rvbench's."""
    from pyautoattack import AutoAttack

    x, y = (tensor.to(job.device) for tensor in setup.conditions({job.profile: count}).images[:])
    started = time.perf_counter()
    points, _ = AutoAttack(named.model, eps=THREAT.eps, device=job.device, seed=0).run_standard_evaluation(x, y)
    seconds = time.perf_counter() - started
    with torch.no_grad(), true_float32(job.device):
        answers = torch.cat([named.model(part).argmax(1) for part in points.split(250)])
    return _figures((answers == y).cpu().numpy(), seconds)


def _profile(job: Job, setup: Setup, named: NamedModel, count: int) -> dict[str, Any]:
    """The kernels on which cascade spends most."""
    on_gpu = job.device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        seconds = _ours(job, setup, named, "cascade", count, keep=False)["seconds"]
    spent = [
        ((each.self_device_time_total if on_gpu else each.self_cpu_time_total) / 1e6, each.count, each.key[:160])
        for each in profiler.key_averages()
    ]
    kernels = [f"{time:.3f} s in {calls} calls of {name}" for time, calls, name in sorted(spent, reverse=True)[:30]]
    return {"n": count, "seconds": seconds, "in_kernels": round(sum(each[0] for each in spent), 2), "kernels": kernels}
