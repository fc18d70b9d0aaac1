"""Distances, certificates and corruptions, against what is known of a linear model."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import rvbench
from helpers import Linear, cli, cli_json, linear_problem, refusal
from rvbench.records.distances import median_fields

MODEL = ("--model", "helpers:Linear", "--dataset", "data.npz")


@pytest.fixture
def problem():
    model, x, y = linear_problem(n=40)
    y[0] = (y[0] + 1) % 10
    np.savez("data.npz", x=x.numpy(), y=y.numpy())
    return model, x, y


def test_distances_are_those_to_the_nearest_boundary(problem):
    model, x, y = problem
    with torch.no_grad():
        gaps = model(x).gather(1, y[:, None]) - model(x)
        exact = (gaps / (model.weight[y][:, None] - model.weight).norm(dim=2)).nan_to_num(9).amin(1).clamp(min=0)
    result = rvbench.distances(model, (x, y), norm="l2")
    torch.testing.assert_close(result.distance, exact, rtol=1e-2, atol=1e-4)
    assert result.distance[0] == 0 and result.ci95[0] < result.median < result.ci95[1] and not result.warnings
    command = ("distances", *MODEL, "--norm", "l2", "--eps", "0,0.1")
    (record,) = cli_json(*command, "--plot", "curve.png")
    assert [point["robust_accuracy"] for point in record["curve"]] == [39 / 40, int((exact > 0.1).sum()) / 40]
    assert "(cached)" in cli(*command).stdout and Path("curve.png").exists()


def test_a_distance_that_is_not_found_is_infinite():
    result = rvbench.distances(
        lambda x: 0 * x.flatten(1)[:, :2] + torch.tensor([2.0, 0]), (torch.rand(3, 1, 2, 2), [0] * 3)
    )
    assert result.distance.isinf().all() and result.median == math.inf


def test_the_interval_of_a_median_is_the_textbook_one():
    assert median_fields(np.arange(1.0, 101))["median_ci95"] == [40, 61]
    assert median_fields(np.arange(1.0, 6)) == {"median": 3, "median_ci95": [0, None]}


def test_a_misleading_gradient_changes_no_distance_by_much():
    class Misleading(Linear):
        def forward(self, x):
            decoy = super().forward(x + 2 * x.flip(3))
            return super().forward(x).detach() + (decoy - decoy.detach())

    model, x, y = linear_problem(n=16)
    right, misled = (rvbench.distances(each, (x, y)).distance for each in (model, Misleading()))
    torch.testing.assert_close(misled, right, rtol=0.02, atol=0)  # cascade looks within 99% of each


def test_tables_show_the_truth_between_two_figures(problem):
    model, x, y = problem
    exact = model.exactly_robust(x, y, 0.02)
    assert torch.equal(rvbench.certify(model, (x, y), eps=0.02).certified, exact)
    (proof,) = cli_json("certify", *MODEL, "--eps", 0.02)
    assert (proof["certified_accuracy"], proof["robust_accuracy"]) == (int(exact.sum()) / 40, None)
    (run,) = cli_json("run", *MODEL, "--eps", 0.02)
    assert run["certified_accuracy"] == run["robust_accuracy"] == proof["certified_accuracy"]
    assert "certified %" in cli("run", *MODEL, "--eps", 0.02).stdout and "certified" in cli("leaderboard").stdout
    (again,) = cli_json("certify", *MODEL, "--eps", 0.02, "--plot", "bounds.png")
    assert again["cached"] and again["robust_accuracy"] == run["robust_accuracy"]
    assert "certified_accuracy" not in cli_json("run", *MODEL, "--eps", 0.03)[0]
    assert "not in l1" in refusal("certify", *MODEL, "--norm", "l1")
    with pytest.raises(rvbench.UserError, match="tanh"):
        rvbench.certify(nn.Sequential(model, nn.Tanh()), (x, y))


def test_a_false_proof_is_caught_and_not_shown(problem, monkeypatch):
    monkeypatch.setattr("rvbench.evaluation.measures.certification.certified", lambda target, x, y, threat: y >= 0)
    cli_json("certify", *MODEL, "--eps", 0.02)
    for (record,) in (cli_json("run", *MODEL, "--eps", 0.01), cli_json("leaderboard")):
        assert "certified_accuracy" not in record and record["warnings"][-1]["code"] == "certificate_broken"
    assert "certificate_broken" in cli("certify", *MODEL, "--eps", 0.02).stdout


def test_both_layouts_of_corruptions_give_the_accuracy_of_each_set():
    model, x, y = linear_problem(n=12)
    Path("arrays").mkdir()
    np.save("arrays/labels.npy", y.repeat(5).numpy().astype(np.uint8))
    exact = {}
    for kind in ("fog", "snow", "spatter"):
        sets = [(x + 0.02 * level * torch.randn_like(x)).clamp(0, 1).mul(255).byte() for level in range(1, 6)]
        np.save(f"arrays/{kind}.npy", torch.cat(sets).permute(0, 2, 3, 1).numpy())
        for level, images in enumerate(sets, 1):
            exact[kind, level] = int((model(images / 255).argmax(1) == y).sum()) / 12
            for row, image in enumerate(images):
                (folder := Path(f"folders/weather/{kind}/{level}/{y[row]}")).mkdir(parents=True, exist_ok=True)
                Image.fromarray(image[0].numpy()).save(folder / f"{row}.png")
    for records in (
        rvbench.corruptions(model, "arrays"),
        cli_json("corruptions", "folders", *MODEL[:2], "--plot", "severities.png"),
    ):
        found = {(record["corruption"], record["severity"]): record["accuracy"] for record in records}
        assert {key: found[key] for key in exact} == exact
        standard = [accuracy for (kind, _), accuracy in exact.items() if kind != "spatter"]
        assert records[-1]["accuracy"] == pytest.approx(np.mean(standard))
        assert records[-1]["warnings"][-1]["code"] == "corruptions_missing"
    assert len(cli("corruptions", "arrays", *MODEL[:2], "--n", 5, "--format", "csv").stdout.splitlines()) == 1 + 4 * 6
    Path("arrays/snow.npy").write_bytes(Path("arrays/snow.npy").read_bytes()[:200])
    assert "Cannot read" in refusal("corruptions", "arrays", *MODEL[:2])
    assert "no corruptions" in refusal("corruptions", "nowhere", *MODEL[:2])
