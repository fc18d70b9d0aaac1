"""A warning goes wherever its figure goes."""

import csv
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from helpers import cli, linear_problem
from rvbench.core.errors import Finding
from rvbench.evaluation import prepared

MODEL, X, Y = linear_problem(2, n=4)
ONE = "--model", "net.py:one", "--dataset", "set.npz"
TWO = *ONE, "--model", "net.py:two", "--attack", "fgsm"
MESSAGE = "Only 50% of a_b are right; give --mean."
IN_LATEX = r"doubt): Only 50\% of a\_b are right; give -{}-mean.\par}"


@pytest.fixture(autouse=True)
def doubted(monkeypatch):
    np.savez("set.npz", x=X.numpy(), y=Y.numpy())
    Path("net.py").write_text("from helpers import Linear\none, two = lambda: Linear(2), lambda: Linear(2, seed=1)\n")
    monkeypatch.setattr(prepared.PreparedModel, "warnings", lambda *_: [Finding("doubt", MESSAGE)])


def assert_warns(*command):
    rows = list(csv.DictReader(cli(*command, "--format", "csv").stdout.splitlines()))
    assert rows and all("doubt" in row["warnings"] and MESSAGE in row["warning_messages"] for row in rows)
    lines = cli(*command, "--format", "latex").stdout.splitlines()
    assert any(IN_LATEX.partition(": ")[2] in line and not line.startswith("%") for line in lines)


@pytest.mark.parametrize(
    "command",
    [
        ("run", *TWO),
        ("run", *TWO, "--per-class"),
        ("run", *TWO, "--target", 1),
        ("run", *TWO, "--threat", "linf:0.01,l2:0.1"),
        ("transfer", *TWO),
        ("audit", *ONE, "--nearest", 0),
        ("distances", *ONE),
        ("certify", *ONE),
        ("detect", "--detector", "mae_det", "--n", 2, "--eps", 0),
    ],
    ids=lambda command: command[0],
)
def test_a_measure_prints_its_warnings(command):
    assert_warns(*command)


def test_corruptions_print_their_warnings():
    Path("sets").mkdir()
    np.save("sets/fog.npy", (X.permute(0, 2, 3, 1) * 255).byte().repeat(5, 1, 1, 1).numpy())
    np.save("sets/labels.npy", Y.repeat(5).numpy())
    assert_warns("corruptions", "sets", *ONE[:2])


def test_stored_results_print_their_warnings():
    cli("run", *TWO, "--eps", "0.01,0.02")
    assert_warns("leaderboard")
    assert_warns("compare", "net:one", "net:two")
    assert all("far too high" in cli("leaderboard", "--format", each).stdout for each in ("csv", "latex"))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and booktabs")
def test_warnings_are_typeset_inside_a_table():
    Path("figures.tex").write_text(text := cli("run", *TWO, "--format", "latex").stdout)
    body = r"\begin{table}\centering\input{figures}\caption{A}\end{table}"
    Path("all.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{body}\end{{document}}"
    )
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "all"], capture_output=True, errors="replace")
    assert f"net:one; net:two, {IN_LATEX}" in text and done.returncode == 0 and "Overfull" not in done.stdout
