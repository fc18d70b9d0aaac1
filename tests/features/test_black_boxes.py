"""--queries against counts that the test keeps itself, and the attack from labels against the closed form."""

import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import rvbench
from helpers import cli, cli_json, linear_problem, refusal


class Brighter(rvbench.Attack):
    """Asks about ever brighter versions, three at a time, and would never stop."""

    def __call__(self, target, x, y, threat):
        for step in range(1, 10**6, 3):
            target(torch.cat([x + (step + more) / 100 for more in range(3)]))


def is_bright(x):
    return x.mean((1, 2, 3)) - 0.5


@pytest.mark.parametrize(("budget", "eps", "last"), [(50, 0.3, 20), (19, 0.3, None), (50, 0.1, None)])
def test_the_counts_are_rvbenchs_and_stop_at_the_budget_and_the_radius(budget, eps, last):
    x = torch.tensor([0.495, 0.455, 0.425, 0.305, 0.6]).view(-1, 1, 1, 1).repeat(1, 1, 2, 2)
    result = rvbench.evaluate(is_bright, (x, torch.zeros(5).long()), Brighter(), eps, queries=budget)
    assert result.queries_used == [1, 5, 8, last, 0] and result.robust_accuracy == (0 if last else 0.2)
    assert result.median_queries == (6.5 if last else 5)
    curve = {point["queries"]: point["success_rate"] for point in result.query_curve}
    assert (curve[1], curve[3], curve[10], curve[budget]) == (0.25, 0.25, 0.75, 1 if last else 0.75)


@pytest.mark.parametrize(
    ("attack", "norm", "eps"),
    [
        *[(attack, "linf", 0.05) for attack in ("square", "rays", "window_search", "torchattacks:Square")],
        *[("square", "l2", 0.3), ("square", "l1", 2)],
    ],
)
def test_the_model_runs_exactly_as_often_as_is_reported(attack, norm, eps):
    if ":" in attack:
        pytest.importorskip("torchattacks")
    model, x, y = linear_problem(n=16, shape=(1, 10, 10))
    result = rvbench.evaluate(model, (x, y), attack, eps, norm=norm, queries=40)
    successes = [count for count in result.queries_used if count]
    assert 0 < len(successes) == (~result.robust).sum() and max(successes) <= 40
    assert result.forward_passes == sum(count or 40 for count in result.queries_used) and not result.backward_passes
    assert result.median_queries == statistics.median(successes)


class Labels(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = linear_problem(2)[0]

    def forward(self, x):
        return self.scores(x).argmax(1).numpy()


def test_labels_alone_give_the_closed_form():
    model, x, y = linear_problem(2, n=32)
    result = rvbench.evaluate(Labels(), (x, y), "rays", 0.02, queries=1000)
    assert torch.equal(result.robust, model.exactly_robust(x, y, 0.02)) and 0 < result.robust_accuracy < 1
    assert result.queries_used == rvbench.evaluate(model, (x, y), "rays", 0.02, queries=1000).queries_used
    with pytest.raises(rvbench.UserError, match="rays"):
        rvbench.evaluate(Labels(), (x, y), "square", 0.02, queries=10)


def test_the_command_keeps_budgets_apart_from_each_other_and_from_the_ranking():
    _, x, y = linear_problem(n=16)
    np.savez("data.npz", x=x, y=y)
    run = "run", "--model", "helpers:Linear", "--dataset", "data.npz", "--eps", "0.02,0.05", "--queries"
    few, many = (cli_json(*run, budget, "--attack", "square,rays") for budget in (2, 60))
    assert many[-1]["robust_accuracy"] < few[-1]["robust_accuracy"] and "median_queries" not in many[-1]
    assert (
        many[3]["queries_used"]
        == cli_json(*run[:-3], "--eps", 0.05, "--queries", 60, "--attack", "square")[0]["queries_used"]
    )
    for form, heading in {"markdown": "median queries", "latex": "median queries", "csv": "success_rate.60"}.items():
        assert heading in cli(*run, 60, "--attack", "square", "--format", form).stdout
    cli(*run, 60, "--attack", "square", "--plot", "curve.svg")
    assert "<!-- queries -->" in Path("curve.svg").read_text() and not Path("results/runs").exists()
    assert all("--attack square" in refusal(*run, 60, "--attack", name) for name in ("cascade", "pgd", "autoattack"))
    assert "lucky" in refusal("run", "--defense", "mae_ens", "--attack", "square", "--queries", 5, "--n", 2)
