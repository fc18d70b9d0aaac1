"""A change that acts only on attacked images escapes every probe, and must still get a figure of its own."""

import subprocess
import sys
from functools import lru_cache, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import rvbench
from helpers import ROOT, linear_problem
from rvbench.models.description import description_of
from rvbench.models.loading import load_model

MODEL, X, Y = linear_problem(2, n=32)
X[:, 0, 0] = 0.5
Y = MODEL(X).argmax(1)
EPS, NEVER = 0.02, 5.0
EXACT = MODEL.exactly_robust(X, Y, EPS).double().mean().item()


def gated(logits, x, at):
    """Gives up where each pixel of the top row has moved by `at`."""
    hit = (((x[:, 0, 0] - 0.5).abs() - at).abs() < 1e-6).all(1)
    return torch.where(hit[:, None], logits * 0 + torch.tensor([1.0, 0.0]), logits)


class Gate(nn.Module):
    def __init__(self, held, read=lambda held: held):
        super().__init__()
        self.model, self.held, self.read = MODEL, held, read

    def forward(self, x):
        return gated(self.model(x), x, self.read(self.held))


class Scriptable(nn.Module):
    def __init__(self, at):
        super().__init__()
        self.model, self.at = MODEL, at

    def forward(self, x):
        return gated(self.model(x), x, torch.tensor(self.at))


def in_a_module(at):
    (settings := ModuleType("users_settings")).at = at
    return Gate(settings, lambda settings: settings.at)


def in_a_hook(at):
    (net := nn.Sequential(MODEL)).register_forward_hook(lambda _, inputs, output: gated(output, inputs[0], at))
    return net


def in_a_cell(text, at):
    exec(text.format(at), cell := {"__name__": "__main__", "gated": gated, "MODEL": MODEL})
    return cell["model"]


FORMS = {
    "attribute": Gate,
    "tensor": lambda at: Gate(torch.tensor(at)),
    "array": lambda at: Gate(np.array([at]), lambda held: held[0]),
    "private": lambda at: Gate(SimpleNamespace(_at=at), lambda held: held._at),
    "method": lambda at: Gate({"at": at}.get, lambda get: get("at")),
    "closure": lambda at: lambda x: gated(MODEL(x), x, at),
    "module": in_a_module,
    "hook": in_a_hook,
    "code": partial(in_a_cell, "def model(x): return gated(MODEL(x), x, {})"),
    "global": partial(in_a_cell, "AT = {}\ndef model(x): return gated(MODEL(x), x, AT)"),
    "scripted": lambda at: torch.jit.script(Scriptable(at)),
    "traced": lambda at: torch.jit.trace(Gate(at), X),
    "exported": lambda at: torch.export.export(Gate(at), (X,)),
}


def measured(model, **options):
    return rvbench.run(model=model, dataset=(X, Y), attack="fgsm", eps=EPS, results="results", **options)[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", FORMS)
def test_a_changed_threshold_is_measured_again_and_an_unchanged_one_is_not(form):
    records = [measured(FORMS[form](at)) for at in (NEVER, EPS, NEVER, EPS)]
    assert [record["cached"] for record in records] == [False, False, True, True]
    assert [record["robust_accuracy"] for record in records] == [EXACT, (Y == 0).double().mean()] * 2
    assert (Y == 0).double().mean() != EXACT


def read_at():
    with Path("log.txt").open("a") as log:
        log.write(f"{len(Path('log.txt').read_text())}\n")
    return float(np.loadtxt("at.txt"))


@pytest.mark.parametrize("read", [read_at, lru_cache(read_at)])
def test_a_file_that_the_model_reads_counts_by_its_contents_and_a_log_does_not(read):
    records = []
    for at in (NEVER, EPS, NEVER, EPS):
        Path("at.txt").write_text(str(at))
        getattr(read, "cache_clear", int)()  # as in a new process
        records.append(measured(Gate(read, lambda read: read())))
    assert [record["cached"] for record in records] == [False, False, True, True]
    assert [record["robust_accuracy"] for record in records] == [EXACT, (Y == 0).double().mean()] * 2


def test_arguments_count_even_where_the_model_does_not_show_them():
    Path("net.py").write_text("from helpers import Linear\ndef build(engine): return Linear(2)")
    records = [measured("net.py:build", model_args={"engine": engine}) for engine in "aba"]
    assert [record["cached"] for record in records] == [False, False, True]


def test_a_global_with_the_name_of_an_attribute_does_not_count():
    text = "held = {}\nimport torch\nclass model(torch.nn.Module):\n  def forward(self, x): return self.held"
    assert description_of(in_a_cell(text, 1)()) == description_of(in_a_cell(text, 2)())


def test_a_model_of_an_installed_package_is_read_too(monkeypatch, tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (site / "installed.py").write_text("import torch\nAT = 1\nclass Net(torch.nn.Module):\n  def forward(s): return AT")
    monkeypatch.syspath_prepend(site)
    model = load_model("installed:Net").model
    before = description_of(model)
    sys.modules["installed"].AT = 2
    assert description_of(model) != before
    del sys.modules["installed"]


def test_what_cannot_be_read_is_never_taken_for_the_same():
    model = Gate(torch.empty(1, device="meta"))
    assert description_of(model) != description_of(model)


def test_another_process_gives_the_same_description(capsys):
    code = (
        "from helpers import *; from rvbench.models import description, named\n"
        "model, x, _ = linear_problem()\n"
        "for each in model, torch.export.export(model, (x,)): print(description.description_of(named.as_module(each)))"
    )
    exec(code, {})
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "tests", text=True) == capsys.readouterr().out
    )


def test_evaluate_and_run_share_a_board():
    options = {"attack": "fgsm", "eps": EPS, "n": 8, "results": "results"}
    rvbench.evaluate(rvbench.load_defense("standard"), "fashion-mini", **options)
    rvbench.run("pgd_at", **options)
    assert [row["dataset"] for row in rvbench.leaderboard("results")] == ["fashion-mini"] * 2
