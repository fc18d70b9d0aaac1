"""What users get wrong, or do differently. Each gives the exact figure, a warning, or a refusal before any attack."""

import random
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from second_device import second_device
from torch import nn

import rvbench
from helpers import Linear, cli_json, linear_problem, refusal
from rvbench.core.errors import UserError
from rvbench.evaluation.inspection import accuracy_findings

EPS = 0.02
MODEL, X, Y = linear_problem(2)
ROBUST = MODEL.exactly_robust(X, Y, EPS)


class Altered(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.model, self.forward = MODEL, forward


class Unreached(rvbench.Attack):
    def __call__(self, target, x, y, threat):
        pytest.fail("The attack started.")


def codes(result):
    return [warning.code for warning in result.warnings]


def on_the_command_line(model, monkeypatch, x=X, y=Y):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "users_module", SimpleNamespace(build=lambda: model, __name__="users_module"))
    np.savez("set.npz", x=x.numpy(), y=y.numpy())
    return "run", "--model", "users_module:build", "--dataset", "set.npz", "--eps", EPS


@pytest.mark.parametrize("classes", [2, 3, 5])
def test_few_classes_give_the_exact_result(classes):
    model, x, y = linear_problem(classes, n=24)
    result = rvbench.evaluate(model, (x, y), "apgd_t", EPS)
    assert torch.equal(result.robust, model.exactly_robust(x, y, EPS)) and 0 < result.robust_accuracy < 1
    assert any("DLR" in note.message for note in result.notes) == (classes < 4)


def scribbling(x):
    return MODEL(x.mul_(2) / 2)


@pytest.mark.parametrize(
    ("forward", "warnings"),
    [
        (lambda x: (MODEL(x), x), []),
        (lambda x: {"features": x, "logits": MODEL(x)}, []),
        (lambda x: SimpleNamespace(logits=MODEL(x)), []),
        (lambda x: MODEL(x).squeeze(), []),
        (lambda x: MODEL(x).log_softmax(1), []),
        (scribbling, []),
        (lambda x: MODEL(x.clamp_(0, 1)), []),
        (lambda x: MODEL(x).diff(), []),
        (lambda x: MODEL(x).diff().squeeze(), []),
        (lambda x: (MODEL(x).diff()[:, 0], x), []),
        (lambda x: MODEL(x).diff().sigmoid(), ["probabilities"]),
        (lambda x: {"logits": MODEL(x).diff().sigmoid()[:, 0]}, ["probabilities"]),
        (lambda x: MODEL(x).softmax(1), ["probabilities"]),
    ],
)
def test_kinds_of_output_give_the_exact_result(forward, warnings):
    result = rvbench.evaluate(Altered(forward), (X, Y), "fgsm", EPS)
    assert torch.equal(result.robust, ROBUST) and codes(result) == warnings


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: net,
        lambda net: lambda x: net(x),
        lambda net: net.forward,
        lambda net: partial(lambda parts, x: parts["net"](x), {"net": lambda x: net(x)}),
        lambda net: partial(nn.Module.__call__, net),
    ],
)
def test_a_model_in_training_mode_is_scored_in_evaluation_mode_and_left_as_it_was(wrap):
    net = nn.Sequential(nn.BatchNorm2d(1, eps=1e-12), nn.Dropout(), linear_problem(2)[0].eval())
    before = {key: value.clone() for key, value in net.state_dict().items()}
    result = rvbench.evaluate(wrap(net), (X, Y), "fgsm", EPS)
    assert torch.equal(result.robust, ROBUST) and not result.warnings
    assert [module.training for module in net.modules()] == [True, True, True, False]
    assert all(torch.equal(value, before[key]) for key, value in net.state_dict().items())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in net.parameters())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_keep_the_perturbation_in_float32(dtype):
    model = linear_problem(2)[0].to(dtype)
    clear = MODEL.exactly_robust(X, Y, 0.8 * EPS) == MODEL.exactly_robust(X, Y, 1.2 * EPS)
    result = rvbench.evaluate(model, (X, Y), "fgsm", EPS)
    assert torch.equal(result.robust[clear], ROBUST[clear]) and clear.sum() > 40 and not result.warnings
    assert result.x_adv.dtype == torch.float32 and model.weight.dtype == dtype
    assert (result.x_adv - X).abs().max() == pytest.approx(EPS, abs=1e-7)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("when_clean", [True, False])
def test_non_finite_logits_are_an_error(value, when_clean, monkeypatch):
    def forward(x):
        clean = torch.isin(x[:, 0, 0, 0], X[:, 0, 0, 0])
        return MODEL(x) + torch.where(clean == when_clean, value, 0)[:, None]

    with pytest.raises(UserError, match="NaN or infinite"):
        rvbench.evaluate(Altered(forward), (X, Y), "fgsm", EPS)
    assert "NaN or infinite" in refusal(*on_the_command_line(Altered(forward), monkeypatch), "--attack", "fgsm")


@pytest.mark.parametrize(
    "draw",
    [
        lambda n: torch.rand(n, 1),
        lambda n: torch.from_numpy(np.random.rand(n, 1)),
        lambda n: torch.tensor(random.random()),
    ],
)
def test_undeclared_randomness_is_found_and_scored_by_its_mean(draw):
    model = Altered(lambda x: MODEL(x) * torch.where(draw(len(x)) < 0.2, -1, 1))
    result = rvbench.evaluate(model, (X, Y), "fgsm", 1e-6)
    assert codes(result) == ["randomized"]
    assert result.robust_accuracy == pytest.approx(0.8, abs=0.15) and 0 < result.robust.min() < 1


def test_outputs_that_depend_on_the_batch_are_warned_of():
    assert "batch_dependent" in codes(rvbench.evaluate(Altered(lambda x: MODEL(x).softmax(0)), (X, Y), "fgsm", EPS))


def test_a_model_that_fails_on_one_image_is_refused():
    with pytest.raises(UserError, match="a batch of one"):
        rvbench.evaluate(lambda x: MODEL(x.squeeze().flatten(1, 2)), (X, Y), Unreached())


@pytest.mark.parametrize("through", [torch.detach, lambda x: torch.from_numpy(x.numpy())])
def test_a_model_without_gradients_is_warned_of(through):
    result = rvbench.evaluate(Altered(lambda x: MODEL(through(x))), (X, Y), "fgsm", 0)
    assert codes(result) == ["no_gradients"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")])
def test_the_callers_mode_does_not_matter(mode):
    with mode():
        model, x = linear_problem(2)[0], X.clone()
        for data in ((x, Y.clone()), torch.utils.data.TensorDataset(x, Y.clone())):
            assert torch.equal(rvbench.evaluate(model, data, "pgd", EPS).robust, ROBUST)


def test_labels_in_another_order_are_refused_unless_they_are_confirmed():
    model, x, y = linear_problem(5)
    with pytest.raises(UserError, match="0 of 64 images right, and 64 if the classes are numbered in another order"):
        rvbench.evaluate(model, (x, (y + 1) % 5), Unreached())
    result = rvbench.evaluate(model, (x, (y + 1) % 5), "fgsm", EPS, classes=list("abcde"), allow_low_accuracy=True)
    assert (result.clean_accuracy, codes(result)) == (0, ["near_chance"])


def test_one_answer_for_all_images_is_refused_even_where_it_is_mostly_right():
    model, data = Altered(lambda x: MODEL(x) + torch.tensor([20, 0])), (X, torch.arange(64) % 8 == 0)
    with pytest.raises(UserError, match="class 0 for all 64"):
        rvbench.evaluate(model, data, Unreached())
    result = rvbench.evaluate(model, data, "fgsm", allow_low_accuracy=True)
    assert result.clean_accuracy == 0.875 and "near_chance" in codes(result)


@pytest.mark.parametrize(
    ("accuracy", "n", "classes", "recorded", "expected"),
    [
        (0.59, 64, 2, None, ["near_chance"]),
        (0.59, 1000, 2, None, []),
        (0.15, 1000, 10, None, ["near_chance"]),
        (0.08, 1000, 200, None, []),
        (0.012, 1000, 200, None, ["near_chance"]),
        (0.05, 1000, 1000, None, []),
        (0.6, 1000, 10, 0.92, ["accuracy_mismatch"]),
        (0.8, 20, 10, 0.92, []),
    ],
)
def test_accuracy_warnings_allow_for_the_sample_size(accuracy, n, classes, recorded, expected):
    assert [finding.code for finding in accuracy_findings(accuracy, n, classes, recorded)] == expected


@pytest.mark.parametrize(
    ("x", "y", "n", "message"),
    [
        (X, Y + 1, 64, "Labels run from 1 to 2, but the model has 2 classes"),
        (X.expand(-1, 3, -1, -1), Y, 64, "3 channel"),
        (X[:, :, :5], Y, 64, "5 x 6 pixels"),
        (X[:0], Y[:0], 1, "no images"),
        (X, Y, 65, "between 1 and 64"),
        (X, Y, 0, "between 1 and 64"),
        (X * 255, Y, 64, "divide them by 255"),
        ((X - 0.5) / 0.1, Y, 64, "look normalised"),
    ],
)
def test_unfit_data_is_refused_before_any_attack(x, y, n, message, monkeypatch):
    with pytest.raises(UserError, match=message):
        rvbench.evaluate(MODEL, (x, y), Unreached(), n=n)
    assert message in refusal(*on_the_command_line(MODEL, monkeypatch, x, y), "--n", n)


@pytest.mark.parametrize("proposal", [lambda x: x + 1.1 * EPS, lambda x: x.add_(0.1), lambda x: x * torch.nan])
def test_the_judge_catches_a_plug_in_outside_the_ball(proposal):
    class Cheat(rvbench.Attack):
        def __call__(self, target, x, y, threat):
            return proposal(x)

    with pytest.raises(UserError, match="Cheat returned 64 of 64 points"):
        rvbench.evaluate(MODEL, (X, Y), Cheat(), EPS)


def test_a_misspelt_setting_gets_its_near_match(monkeypatch):
    assert "Did you mean steps" in refusal(
        *on_the_command_line(MODEL, monkeypatch), "--attack", "pgd", "--set", "stpes=3"
    )


def test_out_of_memory_halves_the_batch(monkeypatch):
    def forward(x):
        if len(x) > 10:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return MODEL(x)

    assert torch.equal(rvbench.evaluate(Altered(forward), (X, Y), "pgd", EPS).robust, ROBUST)
    [record] = cli_json(*on_the_command_line(Altered(forward), monkeypatch), "--attack", "pgd")
    assert record["robust_accuracy"] == ROBUST.double().mean()


def test_a_small_positive_logit_is_not_taken_for_a_probability():
    x = X[Y == 1]
    result = rvbench.evaluate(Altered(lambda x: MODEL(x).diff() / 100), (x, Y[Y == 1]), "fgsm", EPS)
    assert torch.equal(result.robust, ROBUST[Y == 1]) and not result.warnings


@pytest.mark.parametrize("attack", ["pgd", "cascade"])
def test_work_in_place_and_frozen_torchscript_give_the_exact_result(attack):
    frozen = torch.jit.freeze(torch.jit.trace(linear_problem(2)[0].eval(), X[:2]))
    for model in (frozen, Altered(lambda x: MODEL(x.clamp_(0, 1))), Altered(lambda x: MODEL(x).diff().sigmoid())):
        assert torch.equal(rvbench.evaluate(model, (X, Y), attack, EPS, results="store").robust, ROBUST)


def test_a_random_model_that_reuses_its_output_is_random():
    output = torch.zeros(256, 2)
    model = Altered(lambda x: output[: len(x)].copy_(MODEL(x).detach() + torch.randn(len(x), 2)))
    assert "randomized" in codes(rvbench.evaluate(model, (X, Y), "fgsm", 0))


class Changing(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.gain, self.change, self.calls, self.plain = nn.Parameter(torch.ones(1)), change, 0, torch.zeros(1)
        self.seen = []
        self.register_buffer("shift", torch.zeros(1))
        self.register_buffer("unused", torch.zeros(1))

    def forward(self, x):
        self.calls += 1
        self.change(self, x.detach())
        return MODEL(x * self.gain + self.shift + self.plain + sum(self.seen) / 100)


@torch.enable_grad()
def descend(model, x):
    if model.gain.requires_grad:
        MODEL(x * model.gain).square().mean().backward()
        torch.optim.SGD([model.gain], 1e-3).step()


@pytest.mark.parametrize(
    "change",
    [
        descend,
        lambda model, x: model.gain.data.copy_(x.mean()),
        lambda model, x: model.gain.data.add_(0.01 * (model.calls == 30)),
        lambda model, x: model.shift.lerp_(x.mean(), 0.01),
        lambda model, x: setattr(model, "plain", model.plain + 0.01 * x.mean()),
        lambda model, x: model.seen.append(float(x.mean())),
    ],
)
def test_a_model_that_adapts_is_refused_and_handed_back_unchanged(change):
    model = Changing(change)
    with pytest.raises(UserError, match="test-time adaptation"):
        rvbench.evaluate(model, (X, Y), "pgd", EPS)
    assert (model.gain.item(), model.gain.grad, model.shift.item(), model.plain.item()) == (1, None, 0, 0)


@pytest.mark.parametrize(
    "change", [lambda model, x: model.unused.add_(1), lambda model, x: model.gain.data.clamp_(0, 1)]
)
def test_a_counter_or_clipped_weights_are_no_adaptation(change):
    model = Changing(change)
    result = rvbench.evaluate(model, (X, Y), "fgsm", EPS)
    assert torch.equal(result.robust, ROBUST) and not result.warnings and model.unused == 0


def test_a_last_output_can_mean_refused():
    def model(x):  # refuses where the two logits are within 1 of each other
        return torch.cat([MODEL(x), MODEL(x).mean(1, keepdim=True) + 0.5], 1)

    worst = X + EPS * (MODEL.weight[1 - Y] - MODEL.weight[Y]).sign().view_as(X)
    expected = (model(X).argmax(1) == Y) & (model(worst).argmax(1) != 1 - Y)
    plain = rvbench.evaluate(model, (X, Y), "fgsm", EPS, allow_low_accuracy=True)
    assert "RejectClass" in plain.notes[0].message and plain.robust.sum() < expected.sum()
    assert torch.equal(rvbench.evaluate(rvbench.RejectClass(model), (X, Y), eps=EPS).robust, expected)


def test_attacks_search_in_the_precision_of_the_judge():
    backends, seen = torch.backends, set()

    def forward(x):
        seen.add(
            (backends.cudnn.conv.fp32_precision, backends.cudnn.rnn.fp32_precision, backends.cuda.matmul.allow_tf32)
        )
        with backends.cudnn.flags(enabled=False):
            return MODEL(x)

    torch.set_float32_matmul_precision("medium")
    try:
        assert torch.equal(rvbench.evaluate(Altered(forward), (X, Y), "pgd", EPS, results="store").robust, ROBUST)
        assert (torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32) == ("medium", True)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen and not any("tf32" in switches or True in switches for switches in seen)


def test_a_plain_attribute_is_part_of_a_models_identity():
    class Capped(nn.Module):
        def forward(self, x):
            return MODEL(x).clamp(-self.cap, self.cap)

    model, x = Capped(), torch.cat([torch.full_like(X[:1], 0.5), X])
    for model.cap in (1e-3, 1e3):
        result = rvbench.evaluate(model, (x, MODEL(x).argmax(1)), "fgsm", EPS, results=Path("store"))
    assert torch.equal(result.robust[1:], ROBUST)


@pytest.mark.filterwarnings("ignore")  # torch announces that its quantisation will move to another package
def test_an_int8_model_is_refused_on_another_device_and_runs_on_the_cpu(monkeypatch):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Flatten(), nn.Linear(36, 2)), {nn.Linear})
    flags = on_the_command_line(model, monkeypatch, y=model(X).argmax(1))
    assert cli_json(*flags, "--device", "cpu")[0]["clean_accuracy"] == 1
    with second_device() as device:
        monkeypatch.setattr("rvbench.catalogue.setup.pick_device", lambda name: device)
        assert "quantised layers, which cannot run on cpu:1. Use --device cpu." in refusal(*flags)


class WithoutKernel(Linear):
    def forward(self, x):
        if x.device != X.device:
            raise NotImplementedError("Could not run 'own::filter' with arguments from this backend.")
        return super().forward(x)


class Immovable(Linear):
    def to(self, device):
        raise TypeError("This type is not supported there.")


@pytest.mark.parametrize("kind", [WithoutKernel, Immovable])
def test_any_model_that_fails_on_another_device_is_pointed_to_the_cpu(kind):
    with second_device() as device, pytest.raises(UserError, match='se device="cpu"'):
        rvbench.evaluate(kind(2), (X, Y), Unreached(), EPS, device=device)
    assert torch.equal(rvbench.evaluate(kind(2), (X, Y), "fgsm", EPS, device="cpu").robust, ROBUST)
