"""Real processes for the tests that kill them, and a small problem for them to work on."""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch

from rvbench.attacks import attacks
from rvbench.attacks.pgd import PGD
from rvbench.cli import main

MODEL = """
import torch
import {name}_late
from {name}_parts import Noisy

def build(scale="1"):
    generator = torch.Generator().manual_seed(0)
    return Noisy(float(scale) * torch.randn(3, 64, generator=generator))
"""

PARTS = """
import torch

class Noisy(torch.nn.Module):
    randomized = True

    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(weight)

    def forward(self, x):
        from {name}_late import NOISE

        return (x.flatten(1) - 0.5 + NOISE * torch.randn_like(x.flatten(1))) @ self.weight.T
"""


def own_problem(folder):
    """Flags for 32 images and a user's randomised model, whose verdicts show any change of seed.

    The model's file imports a sibling, which imports another each time it is called.
    """
    name = f"net{abs(hash(str(folder)))}"
    folder.mkdir(exist_ok=True)
    (folder / "net.py").write_text(MODEL.format(name=name))
    (folder / f"{name}_parts.py").write_text(PARTS.format(name=name))
    (folder / f"{name}_late.py").write_text("NOISE = 0.1")
    weight = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    x = torch.rand(112, 1, 8, 8, generator=torch.Generator().manual_seed(1))
    x, y = x.numpy(), ((x.flatten(1) - 0.5) @ weight.T).argmax(1).numpy()
    np.savez(folder / "data.npz", x_test=x[:32], y_test=y[:32], x_train=x[32:], y_train=y[32:])
    return ["--dataset", folder / "data.npz", "--profile", "quick", "--device", "cpu"], f"{folder / 'net.py'}:build"


class Scripted(PGD):
    """A plug-in that notes each shard it starts in $SCRIPT/log, and then obeys the files in that folder.

    `hang-N` and `die-N` apply to the Nth shard that anyone starts; `die-always` and `raise` to all.
    """

    shard_size: ClassVar[int] = 8
    steps: int = 2
    draws: int = 2

    def __call__(self, target, x, y, threat):
        folder = Path(os.environ["SCRIPT"])
        with (folder / "log").open("ab", buffering=0) as log:
            log.write(f"{os.getpid():9} {torch.get_num_threads():2} {os.environ.get('NODE', '-')}\n".encode())
            number = log.tell() // 15
        if (folder / f"die-{number}").exists() or (folder / "die-always").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if (folder / "raise").exists():
            raise KeyError("scripted")
        deadline = time.monotonic() + 300
        while (folder / f"hang-{number}").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return super().__call__(target, x, y, threat)


class Script:
    def __init__(self, folder, monkeypatch):
        self.folder = folder
        folder.mkdir()
        (folder / "log").touch()
        monkeypatch.setenv("SCRIPT", str(folder))
        monkeypatch.setitem(attacks._entries, "scripted", Scripted)

    def order(self, *names):
        """Forget earlier orders and shards."""
        for file in self.folder.iterdir():
            file.unlink()
        for name in ("log", *names):
            (self.folder / name).touch()

    def shards(self):
        """The process, thread count and node of each shard that was started."""
        return [line.split() for line in (self.folder / "log").read_text().splitlines()]


def verdicts(results):
    """Per-sample outcomes, by the key under which they are stored."""
    files = sorted(Path(results, "runs").glob("*.json"))
    assert files
    return {file.name: json.loads(file.read_text())["record"]["outcomes"] for file in files}


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def command_line(arguments):
    attacks.register("scripted")(Scripted)
    main([str(argument) for argument in arguments], prog_name="rvbench")


def _run(arguments, environment, folder, output, prepare):
    os.setsid()
    os.environ.update(environment)
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(output + suffix, os.O_WRONLY | os.O_CREAT), descriptor)
    if prepare:
        prepare()
    command_line(arguments)


def fork_server():
    """Its processes start with torch already imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["rvbench.api.run", "rvbench.api.train", "torch._dynamo", "pytest"])
    return context


class Command:
    """The command line in a process group of its own."""

    def __init__(self, *arguments, prepare=None, **environment):
        self.output = str(Path(f"command-{time.monotonic_ns()}").resolve())
        environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
        self.process = fork_server().Process(
            target=_run, args=(arguments, environment, Path.cwd(), self.output, prepare)
        )
        self.process.start()

    def wait(self):
        """The exit status; minus the signal's number if one ended it."""
        self.process.join(300)
        status = self.process.exitcode
        self.process.kill()
        self.stdout, self.stderr = (Path(self.output + suffix).read_text() for suffix in (".out", ".err"))
        return status

    def records(self):
        assert self.wait() == 0, self.stderr
        return json.loads(self.stdout)


def die_at_step(count):
    """kill -9 once this process has made `count` steps of training, with a checkpoint after every epoch."""
    from rvbench.defenses.training import checkpoints
    from rvbench.defenses.training.trainer import Trainer

    step, made = Trainer.step, []

    def counted(self, *arguments, hooks=True):
        loss = step(self, *arguments, hooks=hooks)
        made.extend([1] * hooks)
        if len(made) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return loss

    Trainer.step, checkpoints.PATIENCE = counted, 0


def limit_file_size(size):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


if __name__ == "__main__":
    command_line(sys.argv[1:])
