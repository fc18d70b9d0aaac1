"""measurements/gpu.py, as far as a CPU can run it quickly. `--toy` runs all of it in a few minutes."""

import json
import random
import subprocess
import sys

import pytest

from gpu_parts.schedule import shortened
from helpers import ROOT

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


def test_a_failed_part_is_named_and_the_next_one_runs(tmp_path):
    (tmp_path / "timings").mkdir()
    (tmp_path / "timings" / "wrn-toy.json").write_text("{")
    command = [sys.executable, ROOT / "measurements/gpu.py", "wrn", "rates", "--toy", "--results", tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 1 and ended.stderr.endswith("Failed: wrn.\n")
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
