"""--weights with a folder or a pattern, on linear models whose robust accuracy is known."""

import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import rvbench
from helpers import Linear, cli, cli_json, linear_problem, refusal

RUN = "run", "--model", "helpers:Linear", "--model-arg", "classes=2", "--dataset", "data.npz", "--eps", 0.02
NOISE = {1: 50, 2: 1, 9: 0, 10: 0.5}  # by epoch; the first is guessing


@pytest.fixture
def exact():
    model, x, y = linear_problem(2)
    np.savez("data.npz", x=x, y=y)
    Path("ck").mkdir(), Path("ck/log.txt").touch()
    figures = []
    for epoch, noise in NOISE.items():
        saved = Linear(2, seed=5)
        saved.weight.data = (model.weight.data + noise * saved.weight.data) / (1 + noise)
        torch.save({"net": saved.state_dict()}, f"ck/wrn28_{epoch}.pt")
        figures.append(saved.exactly_robust(x, y, 0.02).float().mean().item())
    return figures


@pytest.mark.parametrize("weights", ["ck", "ck/wrn*.pt", "ck/*.pt:net", "ck:net"])
def test_the_files_come_in_order_and_the_best_is_named(exact, weights):
    records = cli_json(*RUN, "--attack", "fgsm", "--weights", weights)
    assert [(each["epoch"], each["robust_accuracy"]) for each in records] == list(zip(NOISE, exact, strict=True))
    assert [each["best"] for each in records] == [figure == max(exact) for figure in exact]


def test_the_plot_and_the_table(exact):
    Path("ck/last.pt").write_bytes(Path("ck/wrn28_10.pt").read_bytes())
    shown = cli(*RUN, "--attack", "fgsm,pgd", "--weights", "ck", "--plot", "epochs.svg").stdout
    assert "wrn28_9.pt" in next(line for line in shown.splitlines() if "Best checkpoint" in line)
    assert all(f"<!-- {word} -->" in Path("epochs.svg").read_text() for word in ("epoch", "clean", "linf 0.02", "best"))
    assert len(cli_json(*RUN, "--weights", "ck", "--dry-run")) == 5


def test_the_checkpoints_share_the_images_that_a_source_was_not_trained_on(exact):
    given = *RUN, "--attack", "fgsm", "--source", "standard", "--profile", "quick", "--set", "epochs=1", "--dry-run"
    series, single = (cli_json(*given, "--weights", weights)[-1]["n"] for weights in ("ck", "ck/wrn28_9.pt"))
    assert series == single < 64


def test_a_damaged_file_costs_only_its_own_row(exact):
    Path("ck/wrn28_11.pt").write_bytes(b"PK")
    result = cli(*RUN, "--attack", "fgsm", "--weights", "ck")
    assert result.exit_code == 2 and "wrn28_11.pt" in result.stderr and result.stdout.count("| fgsm") == 4


def test_refused_where_there_is_no_file_or_none_that_works(exact):
    assert "no checkpoint" in refusal(*RUN, "--weights", "ck/*.pth")
    for file in Path("ck").glob("*.pt"):
        torch.save({"weight": torch.zeros(2, 36)}, file)
    assert "--allow-low-accuracy" in refusal(*RUN, "--weights", "ck")


class Counted(Linear):
    alive, most = weakref.WeakSet(), 0

    def forward(self, x):
        Counted.alive.add(self)
        Counted.most = max(Counted.most, len(Counted.alive))
        return super().forward(x)


def test_the_checkpoints_are_not_all_in_memory_at_once(exact):
    for epoch in range(11, 17):
        Path(f"ck/wrn28_{epoch}.pt").write_bytes(Path("ck/wrn28_9.pt").read_bytes())
    assert len(rvbench.run(model=Counted(2), weights="ck", dataset="data.npz", attack="fgsm")) == 10
    assert Counted.most <= 2
