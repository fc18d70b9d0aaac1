"""An attack whose points change must raise its `version`, or stores would answer with the old attack's figures.

After raising one, add its points with: RVBENCH_PIN_POINTS=1 pytest tests/attacks/test_versions.py
"""

import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn

from rvbench.attacks import attacks
from rvbench.core.model import Ensemble, Guarded
from rvbench.core.seeds import seeded
from rvbench.core.target import Target
from rvbench.core.threat import Threat

PINNED = Path(__file__).with_name("points")
RADII = {"linf": 0.06, "l2": 0.25, "l1": 0.6, "l0": 1}
BRIEF = {"a3": {"trials": 2, "passes": 12, "rounds": 1}, "pf_a3": {"restarts": 1}, "mora": {"steps": 4}}
BRIEF |= {"orthogonal_pgd": {"steps": 8}, "window_search": {"queries": 40}, "sigma_zero": {"steps": 40}}
# The authors' attacks take seconds for an image that resists, so they get radii at which none does.
WIDE = {"rays", "autoattack", "apgd_t", "fab", "square"}


def network():
    """In float64, so that another processor's rounding does not send a search another way."""
    return nn.Sequential(nn.Flatten(), nn.Linear(25, 12), nn.Tanh(), nn.Linear(12, 4)).double()


def convolutional():
    """It reaches the softening of activations and the folding of batch norm."""
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 4)
    nn.init.uniform_(layers[1].running_var, 0.05, 0.2)
    return nn.Sequential(*layers).double()


class Rounded(nn.Sequential):
    def forward(self, x):
        return super().forward((255 * x).round() / 255)


class Routed(nn.ModuleList):
    def forward(self, x):
        first, second = (each(x) for each in self)
        return first.where(first.amax(1, keepdim=True) > second.amax(1, keepdim=True), second)


class Noisy(nn.Sequential):
    def forward(self, x):
        return super().forward(x + 0.02 * torch.rand_like(x))


class Watched(Guarded):
    def __init__(self):
        super().__init__()
        self.classifier = network()

    def forward(self, x):
        return self.classifier(x)

    def guarded(self, x):
        return self(x), 10 * (x.mean((1, 2, 3)) - 0.6)


MODELS = {
    "plain": network,
    "ensemble": lambda: Ensemble([network(), network()]),
    "random": lambda: Noisy(network()),
    "guarded": Watched,
    "convolutional": convolutional,
    "rounded": lambda: Rounded(convolutional()),
    "routed": lambda: Routed([network(), network()]),
}
CASES = [(name, "plain", norm) for name in attacks.names() for norm in attacks[name].norms]
CASES += [("cascade", "random", norm) for norm in ("l1", "l0")]
CASES += [("cascade", kind, norm) for kind in ("convolutional", "rounded", "routed") for norm in ("linf", "l2")]
CASES += [(name, "convolutional", "linf") for name in ("apgd_ce", "window_search")]
CASES += [(name, "ensemble", "linf") for name in ("cascade", "mora")]
CASES += [(name, "random", "linf") for name in ("cascade", "fgsm", "pgd", "window_search")]
CASES += [(name, "guarded", "linf") for name in ("cascade", "orthogonal_pgd")]


def changes(name, kind, norm):
    """Each pixel's change, in thousandths of the radius."""
    threat = Threat(norm, RADII[norm] * (8 if name in WIDE else 1))
    with seeded("pinned points"):
        model, x = MODELS[kind]().eval().requires_grad_(False), torch.rand(6, 1, 5, 5)
        y = model(x.double()).argmax(1)
        target = Target(model, num_classes=4, randomized=kind == "random")
        points = attacks[name](**BRIEF.get(name, {}))(target, x.clone(), y, threat)
    return (1000 * (points - x) / threat.eps).round().int().flatten()


@pytest.mark.parametrize(("name", "kind", "norm"), CASES)
def test_points_change_only_with_the_version(name, kind, norm):
    file, case = PINNED / f"{name}-{attacks[name].version}.json", f"{kind} {norm}"
    pinned, found = json.loads(file.read_text()) if file.exists() else {}, changes(name, kind, norm)
    if case not in pinned and os.environ.get("RVBENCH_PIN_POINTS"):
        pinned[case] = " ".join(map(str, found.tolist()))
        file.write_text(json.dumps(pinned, indent=1) + "\n")
    assert case in pinned, f"No points are pinned for this version of {name}; see the top of this file."
    difference = (found - torch.tensor(list(map(int, pinned[case].split())))).abs().max()
    assert found.any() and difference <= 2, f"{name} finds other points now. Raise its `version`."
