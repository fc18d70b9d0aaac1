"""Searches in TF32 and in 16 bits give the verdicts of float32. Here the models round as a GPU would."""

import pytest
import torch
from masking import Wrapped
from torch import nn

import rvbench
from helpers import linear_problem

MODEL, X, Y = linear_problem(2, n=200)


def codes(result):
    return {note.code: note.message for note in result.notes}


def in_tf32():
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def rounding_by(error):
    """In TF32 it favours the wrong class of every image of X."""

    def forward(model, x):
        labels = Y[torch.cdist(x.detach().flatten(1), X.flatten(1)).argmin(1)]
        return model(x) - in_tf32() * error * nn.functional.one_hot(labels, 2)

    return Wrapped(MODEL, forward)


class FirstSuccess(rvbench.Attack):
    """Like Square or FAB, it stops as soon as it is past the boundary."""

    def __call__(self, target, x, y, threat):
        step = rvbench.get_attack("fgsm")()(target, x, y, threat) - x
        found = x + step
        for share in torch.linspace(1, 0, 201):
            points = x + share * step
            found = points.where((target(points).argmax(1) != y).view(-1, 1, 1, 1), found)
        return found


@pytest.fixture
def tensor_cores(monkeypatch):
    monkeypatch.setattr("rvbench.attacks.gradients.tensor_cores.has_tf32", lambda device: True)


@pytest.mark.parametrize("attack", [FirstSuccess(), "cascade", "minimum_margin"])
def test_no_success_is_lost_to_the_rounding_of_tf32(attack, tensor_cores):
    result = rvbench.evaluate(rounding_by(0.015), (X, Y), attack, 0.02)
    assert "tf32" in codes(result) and torch.equal(result.robust, MODEL.exactly_robust(X, Y, 0.02))


def test_without_the_second_search_they_would_be(tensor_cores, monkeypatch):
    monkeypatch.setattr(FirstSuccess, "allows_for_rounding", True)
    robust = rvbench.evaluate(rounding_by(0.015), (X, Y), FirstSuccess(), 0.02).robust
    assert robust.sum() > MODEL.exactly_robust(X, Y, 0.02).sum() + 10


def test_tf32_is_not_used_where_it_is_too_coarse(tensor_cores):
    result = rvbench.evaluate(rounding_by(0.3), (X, Y), FirstSuccess(), 0.02)
    assert "tf32" not in codes(result) and torch.equal(result.robust, MODEL.exactly_robust(X, Y, 0.02))


def test_no_search_plans_kernels_for_each_batch_size(tensor_cores, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    seen = set()

    def forward(model, x):
        seen.add((in_tf32(), torch.backends.cudnn.benchmark, torch.backends.cuda.cudnn_sdp_enabled()))
        return model(x)

    rvbench.evaluate(Wrapped(MODEL, forward), (X, Y), "pgd", 0.02)
    assert {flags for flags in seen if flags[0]} == {(True, False, False)}
    assert torch.backends.cudnn.benchmark and torch.backends.cuda.cudnn_sdp_enabled() and not in_tf32()


@pytest.fixture
def both_half_types(monkeypatch):
    monkeypatch.setattr("rvbench.attacks.gradients.views.half_types", lambda *_: [torch.bfloat16, torch.float16])


@pytest.mark.parametrize(("eps", "precision"), [(0.03, "bfloat16"), (0.003, "float16"), (1e-5, None)])
def test_the_coarsest_type_that_keeps_the_radius_is_used_and_named(eps, precision, both_half_types):
    model, x, y = linear_problem(n=256)
    result = rvbench.evaluate(model, (x, y), eps=eps)
    assert codes(result).get("half_precision") == (precision and f"Most gradients were taken in {precision}.")
    assert torch.equal(result.robust, model.exactly_robust(x, y, eps))


def test_a_randomised_model_is_searched_in_16_bits(both_half_types):
    noisy = Wrapped(MODEL, lambda model, x: model(x + 1e-4 * torch.randn(x.shape).to(x)))
    result = rvbench.evaluate(noisy, (X, Y), eps=0.03)
    assert "half_precision" in codes(result) and result.robust.sum() <= MODEL.exactly_robust(X, Y, 0.0298).sum()


def test_a_guarded_model_is_searched_in_16_bits(both_half_types):
    class Watched(rvbench.Guarded):
        def __init__(self):
            super().__init__()
            self.model = MODEL

        def guarded(self, x):
            return self.model(x), x.mean((1, 2, 3)) - 2

    result = rvbench.evaluate(Watched(), (X, Y), eps=0.03)
    assert "half_precision" in codes(result) and torch.equal(result.robust, MODEL.exactly_robust(X, Y, 0.03))
