"""measurements/gpu.py, as far as a CPU can run it quickly. `--toy` runs all of it in a few minutes."""

import json
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gpu
import pytest
import torch
from processes import fork_server

import rvbench
from gpu_parts.schedule import shortened
from rvbench.papers.experiment import load_papers

FULL, LEAST, COST = {"a": 100, "b": 100, "c": 200}, {"a": 10, "b": 20, "c": 50}, {"a": 1, "b": 2, "c": 4}


@pytest.mark.parametrize(
    ("seconds", "epochs"),
    [(2000, (100, 100, 200)), (1050, (50, 100, 200)), (900, (10, 45, 200)), (450, (10, 20, 100)), (125, (5, 10, 25))],
)
def test_the_least_important_stages_are_cut_first(seconds, epochs):
    assert tuple(shortened(FULL, LEAST, COST, seconds).values()) == epochs


def test_the_epochs_always_fit():
    generator = random.Random(0)
    for _ in range(300):
        cost, seconds = {name: generator.uniform(0.01, 5) for name in FULL}, generator.uniform(-10, 2000)
        epochs = shortened(FULL, LEAST, cost, seconds)
        assert all(1 <= epochs[name] <= FULL[name] for name in FULL)
        assert sum(count * cost[name] for name, count in epochs.items() if count > 1) <= max(0, seconds) + 1e-9


def test_a_failed_part_is_named_and_the_next_one_runs(tmp_path, monkeypatch):
    (tmp_path / "timings").mkdir()
    (tmp_path / "timings" / "wrn-toy.json").write_text("{")
    monkeypatch.setattr(sys, "argv", ["gpu.py", "wrn", "rates", "--toy", "--results", str(tmp_path)])
    monkeypatch.setattr(gpu, "multiprocessing", SimpleNamespace(get_context=lambda _: fork_server()))  # starts faster
    with pytest.raises(SystemExit, match=r"^Failed: wrn\.$"):
        gpu.main()
    assert json.loads((tmp_path / "timings" / "rates-toy.json").read_text())["acn on fashion, train"]["plain_ms"] > 0


def test_cascade_and_training_need_no_optional_library(tmp_path):
    program = """
import sys
sys.modules.update(dict.fromkeys(["pyautoattack", "optuna", "pooch"]))
import rvbench
settings = {"epochs": 1, "train_size": 64, "validation_size": 8}
(record,) = rvbench.run("fat", "cascade", n=4, settings=settings, results="store")
print(record["n"])
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "4\n"


def test_a_gpus_records_are_shown_elsewhere_with_their_device_and_epochs(monkeypatch):
    with monkeypatch.context() as borrowed:
        borrowed.setattr(torch, "__version__", "2.11.0+cu130")
        for module in ("prepared", "shards"):
            borrowed.setattr(f"rvbench.evaluation.{module}.hardware", lambda device: "cuda x86_64 Some GPU")
        settings = {"epochs": 1, "train_size": 64, "validation_size": 8}
        rvbench.reproduce("acn", table="3", profile="quick", n=2, settings=settings, results="store")
    monkeypatch.setenv("RVBENCH_CACHE", "without-weights")
    report = rvbench.tables("acn", table="3", settings=settings, results="store")
    rvbench.leaderboard("store", html="site")
    for text in (report, Path("site/index.html").read_text()):
        assert "Measured on Some GPU." in text and "epochs=1" in text
    assert "not run" not in report


@pytest.mark.parametrize(("name", "methods"), [("mae", {"mae_ens"}), ("acn", {"acn", "vanilla"})])
def test_the_profile_gpu_plans_the_papers_own_methods_alone(name, methods):
    (paper,) = load_papers(name)
    jobs = {job for exhibit in paper.exhibits.values() for job in exhibit.jobs(paper.scale("gpu"))}
    assert {job.defense for job in jobs} == methods
    assert all(dict(job.settings) in ({}, {"train_seed": 0}) for job in jobs)
