import pytest
import torch
from torch import nn
from torch.nn import functional

from helpers import Linear, linear_problem
from rvbench import Ensemble, UserError, evaluate
from rvbench.attacks.adaptive.mora import MORA, EnsembleView, member_weights, mora_loss
from rvbench.core.model import log_mean_probability
from rvbench.core.target import Target
from rvbench.core.threat import Threat

SHORT = MORA(steps=6)


class MeanLogit(Ensemble):
    def combine(self, member_logits):
        return member_logits.mean(0)


class Majority(Ensemble):
    def combine(self, member_logits):
        return functional.one_hot(member_logits.argmax(2), member_logits.shape[2]).float().sum(0)


def relatives(classes, scale=1.0):
    """Three linear models that mostly agree."""
    members = [Linear(classes) for _ in range(3)]
    for seed, member in enumerate(members):
        member.weight.data = scale * (member.weight.data + 0.3 * Linear(classes, seed=seed + 5).weight.data)
    return members


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.01), ("l2", 0.05)])
def test_is_exact_on_an_ensemble_that_is_linear(classes, norm, eps):
    model, x, _ = linear_problem(classes)
    ensemble = MeanLogit(relatives(classes))
    model.weight.data = torch.stack([member.weight.data for member in ensemble.members]).mean(0)
    y = model(x).argmax(1)
    result = evaluate(ensemble, (x, y), SHORT, eps, norm=norm)
    assert torch.equal(result.robust, model.exactly_robust(x, y, eps, norm))
    assert 0 < result.robust_accuracy < 1


def test_a_plain_model_is_an_ensemble_of_one():
    model, x, y = linear_problem()
    result = evaluate(model, (x, y), SHORT, 0.01)
    assert torch.equal(result.robust, model.exactly_robust(x, y, 0.01))
    assert [note.code for note in result.notes] == ["mora_single"]


@pytest.mark.parametrize("ensemble", [Majority(relatives(2)), Ensemble(relatives(2, scale=1000))])
def test_beats_pgd_where_the_vote_hides_gradients(ensemble):
    x = linear_problem(2)[1]
    y = ensemble(x).argmax(1)
    pgd, mora = (evaluate(ensemble, (x, y), attack, 0.03) for attack in ("pgd", MORA(steps=10)))
    certain = sum(member.exactly_robust(x, y, 0.03).int() for member in ensemble.members) >= 2
    assert mora.robust_accuracy < pgd.robust_accuracy - 0.25
    assert certain.sum() <= mora.robust.sum() <= certain.sum() + 3


def test_weights_are_the_sensitivity_of_the_vote_to_each_member():
    members, y, rival = torch.randn(3, 5, 4, requires_grad=True), torch.zeros(5).long(), torch.full((5,), 2)
    vote = log_mean_probability(members)
    (sensitivity,) = torch.autograd.grad((vote[:, 2] - vote[:, 0]).sum(), members)
    assert torch.allclose(member_weights(members, vote, y, rival, 1.0).exp() / 3, sensitivity[..., 2], atol=1e-6)


def test_the_loss_at_either_end_of_beta():
    logits, y = torch.tensor([[3.0, 1.0, 0.0]]), torch.tensor([0])
    assert torch.allclose(mora_loss(logits[None], logits, y, "softmax", 1.0, None), functional.cross_entropy(logits, y))
    assert torch.allclose(
        mora_loss(logits[None], logits, y, "softmax", 0.0, None), functional.cross_entropy(logits / 2, y)
    )


@pytest.mark.parametrize(("rule", "followed"), [("softmax", False), ("logits", True)])
def test_a_fooled_member_is_left_alone_unless_logits_are_averaged(rule, followed):
    members = torch.tensor([[[2.0, 0.0]], [[0.0, 1.0]]], requires_grad=True)
    mora_loss(members, members.detach().mean(0), torch.tensor([0]), rule, 1.0, None).backward()
    assert members.grad[0].any()
    assert members.grad[1].any() == followed


@pytest.mark.parametrize(("kind", "rule"), [(Ensemble, "softmax"), (MeanLogit, "logits"), (Majority, "voting")])
def test_the_rule_is_recognised(kind, rule):
    assert EnsembleView.of(Target(kind(relatives(10))), linear_problem()[1], 1).rule == rule


def test_members_that_are_not_classifiers_are_attacked_through_the_surrogate():
    class Coded(Ensemble):
        members_classify = False

        def combine(self, member_logits):
            return functional.one_hot(member_logits.sum(0).argmax(1), 10).float()

        def surrogate(self, x):
            return self.members[0](x)

    model, x, y = linear_problem()
    result = evaluate(Coded([model]), (x, y), SHORT, 0.01)
    assert torch.equal(result.robust, model.exactly_robust(x, y, 0.01))
    assert "not classifiers" in result.notes[0].message


def test_an_ensemble_that_bypasses_its_own_parts_is_refused():
    class Inverting(Ensemble):
        def forward(self, x):
            return super().forward(1 - x)

    ensemble, x = Inverting(relatives(3)), linear_problem()[1]
    with pytest.raises(UserError, match="Move any preprocessing into member_logits"):
        evaluate(ensemble, (x, ensemble(x).argmax(1)), SHORT, 0.01)


def test_no_image_is_dropped_on_a_randomised_ensemble_and_every_draw_is_counted():
    _, x, y = linear_problem(2, n=8)
    target = Target(Ensemble(nn.Sequential(nn.Dropout(0.1), member) for member in relatives(2)), randomized=True)
    MORA(steps=2, draws=3)(target, x, y, Threat("linf", 0.2))
    assert target.ledger.backward == 8 * 3 * 2 * (5 + 1)
