"""cascade searches on copies and views of a model. None may answer otherwise than the model, or change it."""

import copy

import pytest
import torch
from masking import Noisy, Wrapped, outside_torch
from torch import nn
from torch.nn import functional

import rvbench
from helpers import Linear, linear_problem
from rvbench.attacks.gradients.partial_gradient import has_partial_gradient
from rvbench.attacks.gradients.views import plain_view
from rvbench.core.target import Target
from rvbench.core.threat import Threat
from rvbench.models.state import in_evaluation

MODEL, X, Y = linear_problem(n=32)
EXACT = MODEL.exactly_robust(X, Y, 0.02)


def attacked(model, x=X, y=Y, eps=0.02):
    result = rvbench.evaluate(model, (x, y), eps=eps)
    return result, {warning.code for warning in result.warnings}


def image_by_image(model, x):
    copied = torch.zeros_like(x)
    for row, image in enumerate(x):
        copied[row] = torch.from_numpy(image.detach().numpy())
    return model(copied)


def scaled_in_place(model, x, through=lambda pixels: pixels):
    pixels = torch.from_numpy(255 * x.detach().numpy())
    through(pixels).div_(255)
    return model(pixels)


def masked_class(model, x):
    return functional.pad(model(x), (0, 1), value=-1e9)


class Normalising(rvbench.Ensemble):
    def forward(self, x):
        return super().forward(x - 0.5)


class Skip(nn.Module):
    """The convolution's output has a second reader, so the batch norm cannot be folded into it."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm, self.model = nn.Conv2d(1, 1, 1, bias=False), nn.BatchNorm2d(1), MODEL
        nn.init.ones_(self.convolution.weight)
        nn.init.constant_(self.norm.weight, 0.2)
        self.norm.running_mean.fill_(0.5)

    def forward(self, x):
        features = self.convolution(x)
        return self.model(features + self.norm(features))


class Alarmed(rvbench.Guarded):
    """It never rejects, unless its alarm reads the features after batch norm."""

    def __init__(self):
        super().__init__()
        self.skip = Skip()

    def guarded(self, x):
        features = self.skip.convolution(x)
        return MODEL(self.skip.norm(features) + 0.5), 0.2 - features.mean((1, 2, 3))


class LabelsOnly(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = MODEL

    def forward(self, x):
        return torch.eye(10)[outside_torch(self.model, x).numpy().argmax(1)]

    def surrogate(self, x):
        return self.model(x).log_softmax(1)


SAME_DECISIONS = {
    "written image by image": lambda: Wrapped(MODEL, image_by_image),
    "scaled in place": lambda: Wrapped(MODEL, scaled_in_place),
    "scaled through a view": lambda: Wrapped(MODEL, lambda model, x: scaled_in_place(model, x, torch.flatten)),
    "an ensemble with its own forward": lambda: Normalising([Wrapped(MODEL, lambda model, x: model(x + 0.5))] * 3),
    "a skip around batch norm, and a masked class": lambda: Wrapped(Skip(), masked_class),
    "an alarm from before batch norm": Alarmed,
    "labels, and logits from the surrogate": LabelsOnly,
    "not finite on black pixels": lambda: Wrapped(MODEL, lambda model, x: model(x + 0 * x.log())),
}


@pytest.mark.parametrize("name", SAME_DECISIONS)
def test_exact_where_a_copy_or_a_view_could_go_wrong(name):
    assert 0 < EXACT.sum() < 10
    assert torch.equal(attacked(SAME_DECISIONS[name]())[0].robust, EXACT)


def test_a_copy_that_answers_otherwise_is_given_up(monkeypatch):
    monkeypatch.setattr("rvbench.attacks.gradients.fast_copy.are_same_answers", lambda *_: True)
    result, codes = attacked(Skip())
    assert torch.equal(result.robust, EXACT) and not codes


def test_a_model_that_overflows_only_in_bfloat16_is_searched_in_float32(monkeypatch):
    monkeypatch.setattr("rvbench.attacks.gradients.fast_copy.has_fast_bfloat16", lambda device: True)
    monkeypatch.setattr("rvbench.attacks.gradients.fast_copy._BFLOAT16_PAYS_FROM", 0)
    x = X.clone()
    x[:, 0, 0, 0] = 1
    y, model = MODEL(x).argmax(1), Wrapped(MODEL, lambda model, x: model(x + 0 * (1 - x.clamp(max=1 - 1e-6)).log()))
    assert torch.equal(attacked(model, x, y)[0].robust, MODEL.exactly_robust(x, y, 0.02))


def test_a_masked_class_does_not_hide_randomness():
    model, x, y = linear_problem(2, n=4)
    assert "randomized" in attacked(Wrapped(Noisy(model, 0.05), masked_class), x, y)[1]


class HardVote(rvbench.Ensemble):
    def combine(self, logits):
        return functional.one_hot(logits.argmax(-1), logits.shape[-1]).sum(0).float()


@pytest.mark.parametrize("declared", [True, False])
def test_half_of_the_votes_win_a_tie_for_the_lower_class(declared):
    members, x = [Linear(2), Linear(2, seed=5)], linear_problem(n=200)[1]
    x = x[(members[0](x).argmax(1) == 1) & (members[1](x).argmax(1) == 1)][:32]
    y, model = torch.ones(len(x)).long(), HardVote(members)
    first, second = (member.exactly_robust(x, y, 0.02) for member in members)
    assert (first != second).sum() > 5
    assert torch.equal(attacked(model if declared else nn.Sequential(model), x, y)[0].robust, first & second)


class TwoParts(nn.Module):
    def __init__(self, shape, classes=10):
        super().__init__()
        self.inside, self.outside, self.whole = (Linear(classes, shape, seed) for seed in (0, 5, 0))
        self.whole.weight.data += self.outside.weight.data

    def forward(self, x):
        return self.inside(x) + outside_torch(self.outside, x)


def test_a_part_outside_torch_is_searched_by_scores():
    model, x = TwoParts((3, 32, 32)), linear_problem(n=8, shape=(3, 32, 32))[1]
    y = model.whole(x).argmax(1)
    result, codes = attacked(model, x, y, 0.002)
    assert torch.equal(result.robust, model.whole.exactly_robust(x, y, 0.002)) and "weak_search" in codes


def test_a_part_outside_torch_is_reported_on_a_random_model():
    model, x = TwoParts((1, 6, 6), 2), X[:4]
    assert "weak_search" in attacked(Noisy(model, 0.05), x, model(x).argmax(1))[1]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("levels", [0, 15, 255])
def test_a_harmless_detach_is_not_taken_for_a_missing_part(seed, levels):
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Flatten(), nn.Linear(36, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(model, x):
        logits = model(x + ((x * levels).round() / levels - x).detach() if levels else x)
        return logits - logits.detach().amax(1, keepdim=True)

    target = Target(Wrapped(network, forward), 10)
    view = plain_view(target)
    assert not has_partial_gradient(target, [view], view, X, Y, Threat("linf", 0.1))


class Monitored(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = MODEL
        self.register_buffer("size", torch.zeros(()))

    def forward(self, x):
        logits = self.model(x)
        with torch.no_grad():
            self.size.add_(logits.abs().mean())
        return logits


def test_a_buffer_that_is_written_in_place_comes_back_without_a_graph():
    attacked(model := Monitored())
    assert not model.size.requires_grad and copy.deepcopy(model).size == 0


def test_a_recurrent_layer_is_in_the_mode_that_cudnn_can_differentiate():
    model, rows = nn.LSTM(6, 4, num_layers=2, dropout=0.5).eval(), X[0, 0]
    expected = model(rows)[0]
    with in_evaluation(model, torch.device("cpu")):
        assert model.training and torch.allclose(model(rows)[0], expected, atol=1e-6)
    assert (model.training, model.dropout) == (False, 0.5)
