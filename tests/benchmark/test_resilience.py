"""Nothing is lost when an evaluation is killed, interrupted or short of disk, and nothing stale is answered."""

import json
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import Command, Script, Scripted, limit_file_size, own_problem, verdicts, wait_until
from safetensors.torch import save_file

from helpers import cli, cli_json

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and limits")


@pytest.fixture
def script(tmp_path, monkeypatch):
    return Script(tmp_path / "script", monkeypatch)


@pytest.fixture
def run(tmp_path):
    """Two cells of four shards each."""
    data, model = own_problem(tmp_path / "own")
    return ["run", *data, "--model", model, "--attack", "scripted", "--eps", "0.02,0.04"]


def undisturbed(run):
    cli_json(*run, "--results", "undisturbed")
    return verdicts("undisturbed")


@pytest.mark.parametrize(("blow", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_finished_shards_outlive_a_signal(script, run, blow, status):
    script.order("hang-7")
    command = Command(*run)
    wait_until(lambda: len(script.shards()) == 7)
    os.killpg(command.process.pid, blow)
    assert command.wait() == status
    assert "Traceback" not in command.stderr

    script.order()
    plan = cli_json(*run, "--dry-run")
    assert [(cell["eps"], cell["jobs_done"], cell["jobs"]) for cell in plan] == [(0.02, 4, 4), (0.04, 2, 4)]
    assert [record["cached"] for record in cli_json(*run)] == [True, False]
    assert len(script.shards()) == 2
    assert verdicts("results") == undisturbed(run)


def test_two_commands_share_a_results_folder(script, run):
    script.order("hang-2")
    first = Command(*run, "--json")
    wait_until(lambda: len(script.shards()) == 2)
    second = Command(*run, "--json").records()
    assert len(script.shards()) == 2 + 7  # the second took over the shard that the first had finished
    (script.folder / "hang-2").unlink()
    assert [record["robust_accuracy"] for record in first.records()] == [record["robust_accuracy"] for record in second]
    assert verdicts("results") == undisturbed(run)


def test_a_write_that_finds_no_room_ends_the_run_and_leaves_no_half_file(script, run):
    cli_json(*run)  # so that the store knows the model, whose record is larger still
    for kind in ("runs", "shards"):
        shutil.rmtree(Path("results", kind))
    command = Command(*run, prepare=partial(limit_file_size, 1000))  # a shard fits, a cell's record does not
    assert command.wait() == 2
    assert "Cannot write" in command.stderr
    assert "Traceback" not in command.stderr
    folders = sorted(file.parent.name for file in Path("results").rglob("*") if file.is_file())
    assert folders == ["models", *["shards"] * 4]

    script.order()
    cli_json(*run)
    assert len(script.shards()) == 4
    assert verdicts("results") == undisturbed(run)


def test_truncated_files_are_named_and_computed_again(script, run):
    run = [*run[:-1], "0.02"]
    cli_json(*run)
    before = verdicts("results")
    damaged = [next(Path("results", kind).resolve().iterdir()) for kind in ("runs", "shards")]
    for file in damaged:
        file.write_bytes(file.read_bytes()[:100])
    script.order()
    result = cli(*run)
    assert result.exit_code == 0
    assert all(f"{file} is truncated" in result.stderr for file in damaged)
    assert len(script.shards()) == 1
    assert verdicts("results") == before


def test_a_failing_cell_lets_the_others_finish(script, run):
    script.order("raise")
    result = cli(*run, "--attack", "fgsm", "--json")
    assert result.exit_code == 3
    finished = [(record["attack"], record["eps"]) for record in json.loads(result.stdout)]
    assert finished == [("fgsm", 0.02), ("fgsm", 0.04)]
    assert "scripted, linf 0.02: KeyError: 'scripted'" in result.stderr
    assert "scripted, linf 0.04: KeyError: 'scripted'" in result.stderr
    assert len(verdicts("results")) == 2


def test_a_failing_training_lets_the_others_finish(script, run):
    result = cli(*run, "--defense", "standard", "--set", "lr=1e30", "--json")
    assert result.exit_code == 2
    assert "training standard: The loss" in result.stderr
    assert [record["eps"] for record in json.loads(result.stdout)] == [0.02, 0.04]


def test_a_change_is_never_answered_from_the_store(script, run, tmp_path, monkeypatch):
    def is_cached(*flags):
        return cli_json(*run[:-1], "0.02", "--n", 8, "--weights", "weights.safetensors", *flags)[0]["cached"]

    weight = torch.randn(3, 64)
    save_file({"weight": weight}, "weights.safetensors")
    assert [is_cached(), is_cached()] == [False, True]

    weight[0, 0] += 1e-3
    save_file({"weight": weight}, "weights.safetensors")
    assert [is_cached(), is_cached()] == [False, True]

    data = dict(np.load(tmp_path / "own" / "data.npz"))
    data["x_test"][7, 0, 0, 0] /= 2
    np.savez(tmp_path / "own" / "data.npz", **data)
    assert [is_cached(), is_cached()] == [False, True]

    data["y_test"][7] = (data["y_test"][7] + 1) % 3
    np.savez(tmp_path / "own" / "data.npz", **data)
    assert [is_cached(), is_cached()] == [False, True]

    assert not any([is_cached("--set", "steps=3"), is_cached("--seed", 1), is_cached("--norm", "l2")])
    monkeypatch.setattr(Scripted, "version", 2)
    assert [is_cached(), is_cached()] == [False, True]


def test_a_dry_run_prices_the_plan_and_does_nothing(script, run, tmp_path):
    plan = cli_json(*run, "--defense", "standard", "--dry-run")
    assert [(job["job"], job["jobs"], job["jobs_done"]) for job in plan] == [("train", 1, 0), *[("evaluate", 4, 0)] * 4]
    assert all(job["estimated_seconds"] > 0 for job in plan)
    assert not script.shards()
    assert not any((tmp_path / folder).exists() for folder in ("results", "cache"))

    cli_json(*run)
    assert [job["estimated_seconds"] for job in cli_json(*run, "--dry-run")] == [0, 0]
    assert "0 job(s) left" in cli(*run, "--dry-run", "--fail-under", 1).stdout
