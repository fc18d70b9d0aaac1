"""Status 0 means success and 1 means --fail-under, whatever goes wrong; and stdout holds the results alone."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rvbench
from helpers import ROOT, cli, linear_problem, refusal
from rvbench.attacks.fgsm import FGSM
from rvbench.core.devices import is_out_of_memory
from rvbench.defenses.training.trainer import Trainer

SMALL = "run", "--defense", "standard", "--attack", "fgsm", "--n", 4


def raising(error):
    def fail(*arguments, **keywords):
        raise error

    return fail


@pytest.mark.parametrize(
    "error", [SystemExit(0), SystemExit(), SystemExit(1), SystemExit("why"), EOFError(), GeneratorExit()]
)
def test_a_crash_in_a_method_exits_3(error, monkeypatch):
    monkeypatch.setattr(FGSM, "__call__", raising(error))
    result = cli(*SMALL, "--fail-under", 0)
    assert (result.exit_code, result.stdout) == (3, "") and type(error).__name__ in result.stderr


def test_a_model_cannot_end_a_script_with_status_0():
    _, x, y = linear_problem()
    with pytest.raises(RuntimeError, match=r"sys\.exit"):
        rvbench.evaluate(lambda x: sys.exit(0), (x, y))


@pytest.mark.parametrize(
    ("error", "status"), [(torch.OutOfMemoryError("CUDA"), 2), (MemoryError(), 2), (KeyError(1), 3)]
)
def test_a_crash_in_training(error, status, monkeypatch):
    monkeypatch.setattr(Trainer, "step", raising(error))
    result = cli("train", "--defense", "standard", "--force")
    assert result.exit_code == status and ("Lower --batch-size" in result.stderr) == (status == 2)
    result = cli(*SMALL, "--set", "epochs=1")
    assert result.exit_code == status and ("batch size with --set" in result.stderr) == (status == 2)


@pytest.mark.parametrize(
    ("message", "is_memory"),
    [
        ("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.", True),
        ("Invalid buffer size: 20.00 GB", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("unsupported memory format", False),
    ],
)
def test_each_allocators_words_for_no_memory(message, is_memory):
    assert is_out_of_memory(RuntimeError(message)) == is_memory


def test_an_unreadable_record_is_named(tmp_path):
    shutil.copytree(ROOT / "tests/formats/v1/store", tmp_path / "results")
    (tmp_path / "results/runs/folder.json").mkdir()
    assert "folder.json" in refusal("leaderboard")


def test_python_hears_of_a_record_that_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr("rvbench.core.progress._visible", False)
    shutil.copytree(ROOT / "tests/formats/v1/store", tmp_path / "results")
    (tmp_path / "results/runs/cut.json").write_text('{"version": 1, "rec')
    with pytest.warns(UserWarning, match="cut.json is truncated"):
        assert rvbench.leaderboard(tmp_path / "results")


@pytest.mark.parametrize("blocked", ["results", "results/runs", "results/shards"])
def test_an_unwritable_store_is_found_before_the_work(blocked, monkeypatch):
    Path(blocked).parent.mkdir(exist_ok=True)
    Path(blocked).touch()
    monkeypatch.setattr(FGSM, "__call__", lambda *_: pytest.fail("the attack ran"))
    assert "Cannot write to" in refusal(*SMALL)


NOISY = """
import atexit, ctypes, os, subprocess, sys, torch

class Net(torch.nn.Linear):
    def forward(self, x):
        ctypes.CDLL(None).printf(b"from C\\n")
        os.write(1, b"from the descriptor\\n")
        print("from Python", file=sys.__stdout__)
        return super().forward(x.flatten(1))

def build():
    subprocess.run(["echo", "from a child"])
    atexit.register(print, "at exit")
    torch.manual_seed(0)
    return Net(784, 10)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="calls the C library and echo")
def test_json_stays_valid_whatever_prints():
    Path("noisy.py").write_text(NOISY)
    command = [sys.executable, "-m", "rvbench", "run", "--model", "noisy.py:build", "--attack", "fgsm", "--n", "4"]
    done = subprocess.run([*command, "--eps", "0", "--json"], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)[0]["n"] == 4
    assert all(said in done.stderr for said in ("from C", "descriptor", "from Python", "a child", "at exit"))
