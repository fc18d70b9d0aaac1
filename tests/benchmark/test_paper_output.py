"""Names, LaTeX, plots and comparisons: what goes from a command into a paper."""

import csv
import random
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import rvbench
from helpers import ROOT, Linear, cli, cli_json, linear_problem, refusal
from rvbench.reports.latex import tabular
from rvbench.reports.tables import Table, in_percent, percent

MODEL, X, Y = linear_problem(2)
ONE = ("--model", "net.py:one", "--dataset", "set.npz")
PAIR = ("--model", "net.py:pair", "--dataset", "set.npz")


@pytest.fixture(autouse=True)
def workspace(isolated):
    np.savez("set.npz", x=X.numpy(), y=Y.numpy())
    Path("net.py").write_text(
        "import rvbench\nfrom helpers import Linear\n"
        "def one(): return Linear(2)\n"
        "def pair(): return rvbench.Ensemble([Linear(2), Linear(2, seed=1)])\n"
        "def twins(): return rvbench.Ensemble([Linear(2), Linear(2)])\n"
    )


def test_a_name_holds_for_rows_the_leaderboard_and_compare():
    flags = "run", *ONE, "--model", "net.py:pair", "--attack", "fgsm"
    cli_json(*flags)
    records = cli_json(*flags, "--name", "Ours, wide", "--name", "Theirs")
    assert [(each["name"], each["cached"]) for each in records] == [("Ours, wide", True), ("Theirs", True)]
    assert {row["name"] for row in cli_json("leaderboard")} == {"Ours, wide", "Theirs"}
    assert cli_json("compare", "net:one", "Theirs")[0]["first"] == "Ours, wide"
    assert [each["name"] for each in cli_json(*flags, "--name", "A,B")] == ["A", "B"]
    assert "name" not in cli_json(*flags)[0]
    assert "in this order: net:one; net:pair" in refusal(*flags, "--name", "A,A")


def test_latex_has_methods_in_rows_and_radii_in_columns():
    text = cli("run", *ONE, "--attack", "fgsm", "--eps", "0.01,0.02", "--name", "λ_1 & co", "--format", "latex").stdout
    header, row = (line.removesuffix(r" \\").split(" & ") for line in text.splitlines() if line.endswith(r"\\"))
    assert [cell.rstrip("}").rpartition("{")[2] for cell in header][2:] == [
        r"$\ell_\infty$ 0.01",
        r"$\ell_\infty$ 0.02",
    ]
    exact = [percent(MODEL.exactly_robust(X, Y, eps).double().mean()) for eps in (0, 0.01, 0.02)]
    assert row[0] == r"$\lambda$\_1 \& co" and row[1::2] == exact and r"{lr@{\ }lr@{\ }lr@{\ }l}" in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and booktabs")
def test_any_table_compiles_and_fits_the_text_width():
    choose = random.Random(0)

    def text():
        return "".join(choose.choices("mMWab_ 1%&#[]{}\\~^$<|*λβ-", k=choose.choice([3, 8, 20, 60])))

    def column(rows):
        figures = [in_percent(choose.uniform(-1, 1), [-0.999, 1]), "0.5", "not run", ""]
        return [text(), *(choose.choice(figures) for _ in range(rows))]

    tables = [
        cli("leaderboard", "--results", ROOT / folder, "--format", "latex").stdout
        for folder in ("results", "results/quick")
    ]
    for count in range(1, 25):
        header, *rows = map(list, zip([text() for _ in range(4)], *(column(3) for _ in range(count)), strict=True))
        tables.append(tabular(Table(text(), header, rows)))
    body = "\n\n".join(tables)
    Path("all.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{body}\end{{document}}"
    )
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "all"], capture_output=True, errors="replace")
    assert done.returncode == 0 and re.findall(r"Overfull \\hbox.*", done.stdout) == []


@pytest.mark.parametrize(
    "command",
    [
        ("run", *ONE, "--attack", "fgsm", "--threat", "linf:0.01,l2:0.1"),
        ("run", *ONE, "--attack", "fgsm", "--target", "1"),
        ("transfer", *PAIR),
        ("audit", *ONE, "--nearest", 0, "--n", 4),
        ("distances", *ONE, "--n", 4),
        ("certify", *ONE),
        ("detect", "--detector", "mae_det", "--n", 2, "--eps", 0),
    ],
    ids=lambda command: command[0],
)
def test_every_measure_has_a_name_both_formats_and_a_plot(command):
    assert "Ours" in cli(*command, "--name", "Ours", "--format", "latex", "--plot", "plot.pdf").stdout
    picture = Path("plot.pdf").read_bytes()
    assert b"/Type3" not in picture and float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", picture)[1]) <= 240
    rows = csv.DictReader(cli(*command, "--name", "Ours", "--format", "csv").stdout.splitlines())
    assert {row.get("name") or row["detector_name"] for row in rows} == {"Ours"}


def test_the_success_rate_counts_only_images_that_all_members_get_right():
    members = [Linear(2), Linear(2, seed=1)]
    right = members[1](X).argmax(1) == Y
    gain = MODEL.weight.detach()[1 - Y] - MODEL.weight.detach()[Y]
    points = X + 0.05 * gain.sign().view_as(X)
    rates = [(member(points).argmax(1) != Y)[right].double().mean().item() for member in members]
    flags = "transfer", *PAIR, "--attack", "fgsm", "--eps", 0.05
    (record,) = cli_json(*flags)
    assert 0 < record["n_all_right"] == right.sum() < len(X) and record["success_matrix"][0] == pytest.approx(rates)
    assert record["success_rate"] == pytest.approx((rates[1] + record["success_matrix"][1][0]) / 2)
    rows = list(csv.DictReader(cli(*flags, "--success-rate", "--format", "csv").stdout.splitlines()))
    assert [float(row["success"]) for row in rows[:2]] == pytest.approx(rates)


def test_compare_covers_transfer_and_names_a_lower_figure_that_it_leaves_out():
    flags = "--dataset", "set.npz", "--attack", "fgsm", "--eps", 0.05
    pair, twins = (cli_json("transfer", "--model", f"net.py:{name}", *flags)[0] for name in ("pair", "twins"))
    (record,) = cli_json("compare", "net:pair", "net:twins")
    gap = pair["average_transfer_robustness"] - twins["average_transfer_robustness"]
    assert (record["measure"], record["difference"]) == ("transfer", pytest.approx(gap))
    assert record["ci95"][0] < gap < record["ci95"][1]
    cli_json(
        "run",
        "--model",
        "net.py:pair",
        "--model",
        "net.py:twins",
        *flags[:2],
        *flags[4:],
        "--attack",
        "pgd",
        "--set",
        "step_size=1e-9",
    )
    (strong,) = cli_json("run", "--model", "net.py:twins", *flags)
    record, _ = rvbench.compare("net:pair", "net:twins", "results")
    assert record["measure"] == "robust" and [each["code"] for each in record["warnings"]] == ["lower_figure_left_out"]
    assert f"{strong['robust_accuracy']:.1%} for net:twins" in record["warnings"][0]["message"]
    assert "more robust" in (tables := cli("compare", "net:pair", "net:twins").stdout) and "less transfer" in tables


def test_compare_points_out_another_network_and_radius_in_released_records_too():
    store = ROOT / "tests/formats/v1/store"
    (record,) = rvbench.compare("standard", "mae_ens", store, eps="8/255")
    (warning,) = (each["message"] for each in record["warnings"] if each["code"] == "trained_differently")
    assert "standard has resnet_mini; mae_ens has encoders" in warning and "training radius 8/255" in warning


def test_a_picture_keeps_only_the_examples_that_it_draws(monkeypatch):
    drawn = []
    monkeypatch.setattr("rvbench.reports.plots.show_examples", lambda examples, *_: drawn.append(examples))
    monkeypatch.setattr("rvbench.attacks.fgsm.FGSM.shard_size", 32)
    flags = "run", *ONE, "--attack", "fgsm", "--eps", 0.05, "--show", "some.png"
    for more in ([], [], ["--save-adv", "all.npz"]):
        cli_json(*flags, *more)
        if not more:
            assert [len(load_file(file)["points"]) for file in Path("results/shards").glob("*.safetensors")] == [8, 8]
    rows = (~MODEL.exactly_robust(X, Y, 0.05)).nonzero().flatten()[:8]
    for examples in drawn:
        assert torch.equal(torch.tensor(np.array([each.clean for each in examples])), X[rows])
        assert np.array_equal([each.adversarial for each in examples], np.load("all.npz")["x"][rows])
