"""Smoothing leaves a two-class linear model as it is, so its true radius is the distance to its boundary."""

from pathlib import Path

import pytest
import torch
from scipy.stats import norm

import rvbench
from helpers import cli, cli_json, linear_problem, refusal


def test_the_radii_are_just_below_the_exact_ones():
    model, x, y = linear_problem(2, n=48)
    exact = (model(x).diff().abs().flatten() / model.weight.diff(dim=0).norm()).detach().double()
    y[wrong := exact.argsort()[-4:]] ^= 1
    exact[wrong] = 0
    result = rvbench.certify(model, (x, y), 0.1, sigma=0.25, samples=10_000, alpha=1e-4)
    assert (result.radius <= exact).all() and ((result.radius > exact - 0.04) | result.abstained).all()
    assert (exact[result.abstained] < 0.1).all()  # four standard deviations of the 100 draws that choose the class
    assert not result.abstained[wrong].any() and result.clean_accuracy == result.accuracy_at(0) <= 44 / 48
    assert torch.equal(result.certified, result.radius > 0.1) and result.certified_accuracy == result.accuracy_at(0.1)


@pytest.mark.parametrize(("alpha", "low", "high"), [(0.2, 0.1, 0.26), (0.001, 0, 0.01)])
def test_on_the_boundary_it_abstains_but_for_the_stated_chance(alpha, low, high):
    x, y = torch.full((400, 1, 2, 2), 0.5), torch.arange(400) % 2
    given = {"sigma": 0.5, "samples": 200, "alpha": alpha, "allow_low_accuracy": True}
    result = rvbench.certify(lambda x: x.mean((1, 2, 3)) - 0.5, (x, y), **given)
    assert low <= 1 - result.abstention_rate <= high


def test_a_model_that_is_always_right_gets_the_largest_radius_that_the_draws_allow():
    x, y = torch.tensor([0.0, 1.0]).view(2, 1, 1, 1).repeat(1, 1, 8, 8), torch.arange(2)
    result = rvbench.certify(lambda x: x.mean((1, 2, 3)) - 0.5, (x, y), sigma=0.25)
    assert result.radius.tolist() == pytest.approx([0.25 * norm.ppf(0.001 ** (1 / 1000))] * 2)


def test_the_command_names_the_smoothed_model_and_keeps_it_apart_from_attacks():
    shared = "--sigma", 0.25, "--samples", 100, "--n", 16, "--no-train"
    certify = "certify", "--defense", "standard,gaussian", *shared
    plain, trained = cli_json(*certify)
    assert plain["certified_accuracy"] + 0.2 < trained["certified_accuracy"] and "robust_accuracy" not in trained
    assert all(record["cached"] for record in cli_json(*certify, "--eps", "0.1,0.2", "--plot", "radii.svg"))
    shown = [cli(*certify, "--format", form).stdout for form in ("markdown", "latex")]
    assert all("gaussian, smoothed with" in text for text in [*shown, Path("radii.svg").read_text()])
    (run,) = cli_json("run", "--defense", "gaussian", "--attack", "fgsm", "--norm", "l2", "--eps", 0.25, "--n", 16)
    assert "certified_accuracy" not in run
    assert "--samples" in refusal(*certify, "--eps", 0.5) and "l2" in refusal(*certify, "--norm", "linf")
    assert "independent" in refusal("certify", "--defense", "mae_ens", *shared[:4], "--n", 2)
