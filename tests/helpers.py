"""Models whose answers are known, and short ways to call the product."""

import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn

from rvbench.cli import main

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
DEBIAN = Path("/usr/share/datasets/fashion-mnist")

needs_shared = pytest.mark.skipif(not (SHARED / "models").is_dir(), reason="needs the published models and CIFAR-10")


class Linear(nn.Module):
    def __init__(self, classes=10, shape=(1, 6, 6), seed=0):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.weight = nn.Parameter(torch.randn(classes, torch.Size(shape).numel(), generator=generator))

    def forward(self, x):
        return (x.flatten(1) - 0.5) @ self.weight.T

    @torch.no_grad()
    def exactly_robust(self, x, y, eps, norm="linf"):
        """Per image, by the closed form. Linf allows for the box; L2 needs images at least eps inside it."""
        gains = (self.weight[None] - self.weight[y][:, None]).double()
        pixels = x.flatten(1)[:, None].double()
        if norm == "linf":
            reach = (gains * ((pixels + eps * gains.sign()).clamp(0, 1) - pixels)).sum(2)
        else:
            reach = eps * gains.norm(dim=2)
        return ((gains * (pixels - 0.5)).sum(2) + reach <= 0).all(1)


def linear_problem(classes=10, n=64, shape=(1, 6, 6), seed=0):
    """A linear model, images in [0.25, 0.75] and its own labels. Some resist 0.02 in Linf or 0.1 in L2, some do not."""
    model = Linear(classes, shape, seed)
    x = 0.25 + 0.5 * torch.rand(n, *shape, generator=torch.Generator().manual_seed(seed + 1))
    return model, x, model(x).argmax(1)


def codes(findings):
    return {finding.code for finding in findings}


def cli(*arguments):
    """The command line in this process; the result has exit_code, stdout and stderr."""
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def cli_json(*arguments):
    result = cli(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def refusal(*arguments):
    """The message of a command that must end as a user's mistake."""
    result = cli(*arguments)
    assert (result.exit_code, result.stdout) == (2, ""), result.output
    assert "Traceback" not in result.stderr
    return result.stderr
