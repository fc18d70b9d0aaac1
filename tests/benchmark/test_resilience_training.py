"""A training that is killed, or finds the disk full, ends with the weights of one that was left alone."""

import re
import sys
from functools import partial
from pathlib import Path

import pytest
from processes import Command, die_at_step, limit_file_size, own_problem

from helpers import cli, cli_json
from rvbench.defenses import defenses
from rvbench.defenses.weight_files import read_weights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and limits")


def training(folder, name):
    """Two epochs a stage, of two steps each."""
    data, _ = own_problem(folder / "own")
    epochs = [f"--set={setting}=2" for setting in defenses[name].setting_names() if setting.endswith("epochs")]
    return ["train", *data, "--defense", name, "--batch-size", 32, "--set", "shift=1", *epochs]


def weights(records):
    description = read_weights(Path(records[0]["weights"]))[1]
    return description["sha256"], description["history"]


def undisturbed(train, monkeypatch):
    monkeypatch.setenv("RVBENCH_CACHE", "undisturbed")
    return weights(cli_json(*train))


@pytest.mark.parametrize(
    ("name", "stages"),
    [("mae_ens", ["guide", "detector", "pre-training", "fine-tuning"]), ("sub_at", ["trajectory", "subspace"])],
)
def test_killed_in_every_epoch_of_every_stage(name, stages, tmp_path, monkeypatch):
    train, resumed = training(tmp_path, name), []
    for _ in range(2 * len(stages)):
        command = Command(*train, "--json", prepare=partial(die_at_step, 3))
        status = command.wait()
        resumed += re.findall(r"Resuming \w+ after epoch (\d) of ([\w-]+)", command.stderr)
        assert status == (0 if len(resumed) == 2 * len(stages) - 1 else -9), command.stderr
    assert resumed == [(epoch, stage) for stage in stages for epoch in "12"][:-1]
    assert weights(command.records()) == undisturbed(train, monkeypatch)


def test_a_checkpoint_that_finds_no_room_leaves_the_last_one(tmp_path, monkeypatch):
    train = training(tmp_path, "standard")
    assert Command(*train, prepare=partial(die_at_step, 3)).wait() == -9
    full = Command(*train, prepare=partial(limit_file_size, 10_000))
    assert full.wait() == 2
    assert "Cannot write" in full.stderr
    assert "Traceback" not in full.stderr
    again = Command(*train, "--json")
    assert weights(again.records()) == undisturbed(train, monkeypatch)
    assert "Resuming standard after epoch 1" in again.stderr


def test_truncated_checkpoints_and_weights_are_named_and_made_again(tmp_path, monkeypatch):
    train = training(tmp_path, "standard")
    assert Command(*train, prepare=partial(die_at_step, 3)).wait() == -9
    for pattern in ("checkpoint.pt", "*.safetensors"):
        (file,) = (tmp_path / "cache").rglob(pattern)
        file.write_bytes(file.read_bytes()[:5000])
        result = cli(*train)
        assert result.exit_code == 0
        assert f"{file} is truncated" in result.stderr
    assert weights(cli_json(*train)) == undisturbed(train, monkeypatch)


def test_two_commands_that_share_a_cache_train_once(tmp_path):
    train = [*training(tmp_path, "standard"), "--set", "epochs=8", "--json"]
    commands = [Command(*train), Command(*train)]
    assert weights(commands[0].records()) == weights(commands[1].records())
    assert sum("Training standard" in command.stderr for command in commands) == 1
