"""Stores of made-up results, for reports whose right answers are then known."""

from dataclasses import replace

import numpy as np

from rvbench.core.keys import digest
from rvbench.papers.experiment import load_papers
from rvbench.papers.results import fingerprint, write_entry
from rvbench.records.outcomes import Outcomes
from rvbench.records.statistics import accuracy_interval
from rvbench.records.summaries import accuracy_fields


def first_right(count, n=100):
    return np.arange(n) < count


def outcomes(right):
    return Outcomes(right.astype(np.uint8), right.astype(np.uint8))


def stored_run(store, name, attack, eps, robust, clean=None, *, model=None, own=False, version=1, **fields):
    n, model = len(robust), digest(model or name)
    clean = first_right(n, n) if clean is None else clean
    run = {"defense": name, "defense_changes": {}, "dataset": "cifar10", "profile": "small", "n": n, "seed": 0}
    run |= {"attack": attack, "attack_changes": {}, "source": None, "norm": "linf", "eps": eps}
    run |= {"clean_accuracy": clean.mean(), "clean_ci95": list(accuracy_interval(clean.mean(), n))}
    run |= {"forward_passes": 0, "backward_passes": 0, "seconds": 0, "warnings": [], "notes": []}
    run |= accuracy_fields(outcomes(robust)) | fields
    run["outcomes"] = {"clean": outcomes(clean).to_json(), "robust": outcomes(robust).to_json()}
    run["provenance"] = {"model_key": model, "weights_sha256": model, "data_sha256": digest(run["dataset"], n)}
    settings = {"pretrained_hash": "0"} | run["defense_changes"] if run["profile"] == "medium" else {}
    run["provenance"] |= {
        "defense_settings": None if own else settings,
        "includes_eps": None,
        "attack_version": version,
    }
    store.write("runs", digest(run), run)
    return run


def stored_transfer(store, members, attack, eps, right):
    """Between two members, each of which gets `right` on the other's examples."""
    record = {"attack": attack, "norm": "linf", "eps": eps, "warnings": [], "matrix": [[right.mean()] * 2] * 2}
    record["outcomes"] = [[outcomes(right).to_json()] * 2] * 2
    record["provenance"] = {"weights_sha256": [digest(members, each) for each in (0, 1)], "data_sha256": "images"}
    store.write("transfers", digest(record), record)
    return record


def fill(store, name, exhibit, robust, clean=lambda job: None, profile="small", settings=None, signs=1.0, n=100):
    """Each job gets the outcomes `robust(job)`, unless that is None. Each model shows `signs`, unless that is None."""
    (paper,) = load_papers(name)
    scale, exhibit = paper.scale(profile, n, settings), paper.exhibits[exhibit]
    for job in exhibit.jobs(scale):
        if job.kind == "robust" and (right := robust(job)) is not None:
            model, command = [job.defense, job.settings, job.dataset, profile, settings], paper.command(exhibit, scale)
            names = {"model": model, "dataset": job.dataset, "profile": profile, "defense_changes": dict(job.settings)}
            run = stored_run(store, job.defense, job.attack, job.eps, right, clean(job), **names)
            write_entry(store, paper, scale, job, command, {"record": fingerprint(run)})
            if signs is not None:
                observed = dict.fromkeys(paper.signs, signs) | {"weights_sha256": digest(model)}
                write_entry(store, paper, scale, replace(job, kind="activity"), command, {"observed": observed})
