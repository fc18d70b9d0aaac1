import json
from pathlib import Path

import pytest
import torch
from masking import MASKS, Noisy, Wrapped
from torch import nn

import rvbench
from helpers import Linear, codes, linear_problem
from rvbench.attacks.gradients.fast_copy import fast_copy
from rvbench.attacks.gradients.goals import Goal
from rvbench.attacks.gradients.repair import Repair
from rvbench.attacks.gradients.views import half_view, plain_view
from rvbench.core.fingerprint import tensor_digest
from rvbench.core.model import Guarded
from rvbench.core.target import Target
from rvbench.core.threat import Threat
from rvbench.data import open_dataset
from rvbench.models.named import tensors_of

AUTOATTACK = json.loads(Path(__file__).with_name("autoattack_survivors.json").read_text())


@pytest.mark.parametrize("theirs", AUTOATTACK, ids=lambda case: f"{case['defense']}-{case['norm']}")
def test_breaks_every_image_that_autoattack_breaks_on_a_real_network(theirs):
    model, images = rvbench.load_defense(theirs["defense"]), open_dataset("fashion-mini").test[: theirs["n"]]
    assert tensor_digest(tensors_of(model)) == theirs["weights_sha256"], "Run autoattack_survivors.py again."
    result = rvbench.evaluate(model, images, "cascade", theirs["eps"], norm=theirs["norm"])
    survivors = set(result.robust.nonzero().flatten().tolist())
    assert survivors <= set(theirs["robust"])
    assert len(survivors) >= len(theirs["robust"]) - 2 > 0


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("seed", range(4))
def test_exact_on_random_linear_models(norm, seed):
    classes, eps = (3, 5, 10, 12)[seed], {"linf": 0.015, "l2": 0.07}[norm]
    model, x, y = linear_problem(classes, n=150, seed=seed)
    assert torch.equal(
        rvbench.evaluate(model, (x, y), eps=eps, norm=norm).robust, model.exactly_robust(x, y, eps, norm)
    )


def test_exact_where_pixels_sit_on_the_box():
    model, x = Linear(), (torch.rand(100, 1, 6, 6) * 3 - 1).clamp(0, 1)
    y = model(x).argmax(1)
    assert torch.equal(rvbench.evaluate(model, (x, y), eps=0.05).robust, model.exactly_robust(x, y, 0.05))


@pytest.mark.parametrize("mask", MASKS)
def test_sees_through_masked_gradients(mask):
    model, x, _ = linear_problem(n=48)
    x = (x * 255).round() / 255
    y = model(x).argmax(1)
    exact = model.exactly_robust(x, y, 4 / 255)
    assert 5 < exact.sum() < 40
    result = rvbench.evaluate(Wrapped(model, MASKS[mask]), (x, y), eps=4 / 255)
    assert torch.equal(result.robust, exact)
    estimated = "estimates" in codes(result.notes)
    assert estimated == (mask in ("reversed gradient", "no derivative", "outside torch"))
    assert estimated == ("weak_search" in codes(result.warnings))


@pytest.mark.parametrize("mask", ["no_grad", "saturated softmax", "NaN gradients", "outside torch"])
def test_sees_through_masked_gradients_in_l2(mask):
    model, x, y = linear_problem(n=32)
    result = rvbench.evaluate(Wrapped(model, MASKS[mask]), (x, y), eps=0.08, norm="l2")
    assert torch.equal(result.robust, model.exactly_robust(x, y, 0.08, "l2"))


@pytest.mark.parametrize("mask", ["rounding", "no_grad", "saturated softmax"])
def test_sees_through_masks_behind_noise(mask):
    linear, x, y = linear_problem(2, n=64)
    result = rvbench.evaluate(Noisy(Wrapped(linear, MASKS[mask]), 0.03), (x, y), eps=0.02)
    assert result.robust_accuracy == pytest.approx(Noisy(linear, 0.03).exact_accuracy(x, y, 0.02), abs=0.025)


def test_noise_without_any_gradient_gets_close_and_a_warning():
    linear, x, y = linear_problem(2, n=64)
    result = rvbench.evaluate(Noisy(Wrapped(linear, MASKS["outside torch"]), 0.03), (x, y), eps=0.02)
    assert -0.025 < result.robust_accuracy - Noisy(linear, 0.03).exact_accuracy(x, y, 0.02) < 0.05
    assert "weak_search" in codes(result.warnings)


class Lock(nn.Module):
    """Wrong once 20 pixels are all above 0.5. Each has a gradient only after those before it are there."""

    def forward(self, x):
        pins = x.flatten(1)[:, :20] - 0.5
        opened = (pins > 0).float().cumprod(1)
        gain = pins[:, 0] + 0.01 * (opened[:, :-1] * pins[:, 1:]).sum(1) + 2 * opened[:, -1]
        return torch.stack([torch.ones_like(gain), gain], 1)


def test_every_image_gets_a_long_run_where_short_ones_predict_nothing():
    x = 0.5 - 0.001 * torch.rand(400, 1, 6, 6)
    result = rvbench.evaluate(Lock(), (x, torch.zeros(400, dtype=torch.long)), eps=0.05)
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)


@pytest.mark.parametrize("mask", MASKS)
def test_repair_changes_no_value(mask):
    model, x, _ = linear_problem(n=8)
    with Repair(x.requires_grad_(), 10, drop_nans=True):
        repaired = MASKS[mask](model, x)
    assert torch.equal(repaired, MASKS[mask](model, x.detach()))


def test_labels_alone_from_outside_torch_are_not_passed_off_as_robust():
    model, x, y = linear_problem(n=16)
    labels_only = Wrapped(model, lambda m, x: torch.eye(10)[MASKS["outside torch"](m, x).numpy().argmax(1)])
    assert "flat_scores" in [warning.code for warning in rvbench.evaluate(labels_only, (x, y), eps=0.005).warnings]


def test_cost_does_not_follow_the_number_of_classes():
    passes = {}
    for classes in (10, 1000):
        model, x, y = linear_problem(classes, n=100)
        result = rvbench.evaluate(model, (x, y), eps=0.005)
        assert torch.equal(result.robust, model.exactly_robust(x, y, 0.005))
        passes[classes] = result.forward_passes + result.backward_passes
    assert passes[1000] < 1.5 * passes[10] < 1.5 * 100 * 250


def test_finds_points_that_a_detector_accepts():
    class Watched(Guarded):
        """Rejects any image whose upper half is not plain grey."""

        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, x):
            return self.model(x)

        def guarded(self, x):
            return self(x), ((x[:, :, :3] - 0.5).abs().mean((1, 2, 3)) - 0.01) / 0.01

    model, x, _ = linear_problem(2)
    x[:, :, :3] = 0.5
    y, lower_half = model(x).argmax(1), Linear(2)
    lower_half.weight.data[:, :18] = 0
    unaware, aware = (rvbench.evaluate(Watched(model), (x, y), attack, 0.04) for attack in ("pgd", "cascade"))
    assert unaware.robust_accuracy == 1
    assert "detector_ignored" in [warning.code for warning in unaware.warnings]
    breakable_unseen = ~lower_half.exactly_robust(x, y, 0.04)
    assert breakable_unseen.sum() > 10
    assert not aware.robust[breakable_unseen].any()


class PreActivation(nn.Module):
    """Its convolution also feeds a shortcut, so folding the batch norm into it would be wrong."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, x):
        x = self.convolution(x)
        return (x + self.norm(x).relu()).view(len(x), -1)


@pytest.mark.parametrize(
    ("build", "norms_left"),
    [(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()), 0), (PreActivation, 1)],
)
def test_the_fast_copy_gives_the_same_logits(build, norms_left):
    model, x = build(), torch.rand(5, 3, 6, 6)
    model(x)
    before = model.eval()(x)
    fast = fast_copy(Target(model), x)
    torch.testing.assert_close(fast(x), before)
    assert sum(isinstance(module, nn.BatchNorm2d) for module in fast.model.modules()) == norms_left
    assert torch.equal(model(x), before)


@pytest.fixture
def bfloat16_pays(monkeypatch):
    """Any processor can compute in bfloat16, if slowly."""
    monkeypatch.setattr("rvbench.attacks.gradients.fast_copy.has_fast_bfloat16", lambda device: True)
    monkeypatch.setattr("rvbench.attacks.gradients.fast_copy._BFLOAT16_PAYS_FROM", 0)


def test_searching_in_bfloat16_is_still_exact(bfloat16_pays):
    model, x, y = linear_problem(n=150)
    passes = []
    model.register_forward_hook(lambda module, inputs, output: passes.append(output.dtype))
    assert torch.equal(rvbench.evaluate(model, (x, y), eps=0.03).robust, model.exactly_robust(x, y, 0.03))
    assert passes.count(torch.bfloat16) > 10  # more than the few that decide whether to use it


def test_bfloat16_is_not_used_where_its_rounding_hides_the_radius(bfloat16_pays):
    model, x, y = linear_problem(n=24)
    assert half_view(plain_view(Target(model)), Target(model), Goal(), x, y, Threat("linf", 0.001)) is None


def test_a_success_in_bfloat16_counts_only_if_the_real_model_agrees(bfloat16_pays):
    model, x, y = linear_problem(2, n=400)
    x, y = x[y == 0], y[y == 0]
    flattering = Wrapped(model, lambda m, x: m(x) + (x.dtype == torch.bfloat16) * x.new_tensor([0, 0.05]))
    result = rvbench.evaluate(flattering, (x, y), eps=0.03)
    assert "half_precision" in codes(result.notes) and torch.equal(result.robust, model.exactly_robust(x, y, 0.03))
