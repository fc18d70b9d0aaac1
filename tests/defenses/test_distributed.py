"""Two processes under torchrun train what one process trains."""

import json
import os
import runpy
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from processes import Command, die_at_step, own_problem

from rvbench.defenses.weight_files import read_weights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")

PROGRAM = Path(__file__).with_name("two_processes.py")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_under_torchrun(tmp_path):
    """One test, because each start of torchrun costs three imports of torch."""
    program = SimpleNamespace(**runpy.run_path(str(PROGRAM)))
    train = ["train", *own_problem(tmp_path / "own")[0], "--defense", "acn", "--set", "epochs=2", "--json"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*torchrun, PROGRAM, tmp_path, *train], env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr

    first, second = (torch.load(tmp_path / f"updates-{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for name in program.EQUAL:
        alone = program.updates(name, tmp_path / "alone")
        assert sum(bool(update.any()) for update in alone.values()) > len(alone) / 2
        for key, update in alone.items():
            assert (first[name][key] - update).abs().max() <= 1e-3 * update.abs().max() + 1e-6, (name, key)

    seen, seen_by_second = (json.loads((tmp_path / f"seen-{rank}.json").read_text()) for rank in (0, 1))
    assert [name for name in program.REFUSED if "without torchrun" in (seen[name] or "")] == program.REFUSED
    assert "7 images cannot be divided among 2" in seen["odd"]
    assert seen.pop("draw") != seen_by_second.pop("draw")
    assert seen == seen_by_second

    trained, again = json.loads("[" + done.stdout.replace("]\n[", "],[") + "]")
    assert (trained[0]["cached"], again[0]["cached"]) == (False, True)
    assert [epoch["processes"] for epoch in read_weights(Path(trained[0]["weights"]))[1]["history"]] == [2, 2]
    assert not (tmp_path / "other-cache").exists()


def test_two_killed_processes_resume_from_the_first_ones_checkpoint(tmp_path):
    train = ["train", *own_problem(tmp_path / "own")[0], "--defense", "acn", "--batch-size", 32, "--json"]
    train += ["--set", "epochs=2", "--set", "shift=1"]

    def pair(cache, prepare=None):
        """With the variables that torchrun would set, and a cache each."""
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
        group |= {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": 2}
        return [Command(*train, prepare=prepare, RANK=rank, RVBENCH_CACHE=f"{cache}{rank}", **group) for rank in (0, 1)]

    def checksum(first, second):
        assert (second.wait(), second.stdout) == (0, ""), second.stderr
        return read_weights(Path(first.records()[0]["weights"]))[1]["sha256"]

    assert [command.wait() for command in pair("killed", partial(die_at_step, 3))] == [-9, -9]
    resumed = pair("killed")
    assert checksum(*resumed) == checksum(*pair("undisturbed"))
    assert "Resuming acn after epoch 1" in resumed[0].stderr
