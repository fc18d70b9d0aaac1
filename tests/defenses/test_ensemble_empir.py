import pytest
import torch
from torch.nn import functional

from helpers import Linear
from rvbench.core.errors import UserError
from rvbench.defenses.ensembles.empir import EMPIR, Convolution, VotingEnsemble, quantize, quantize_weights
from rvbench.defenses.networks.layers import Task


@pytest.mark.parametrize("bits", [2, 4])
def test_quantising_is_idempotent_with_gradient_one(bits):
    values = torch.rand(500, requires_grad=True)
    levels = quantize(values, bits)
    assert len(levels.unique()) == 2**bits
    assert (levels - values).abs().max() <= 0.5 / (2**bits - 1)
    assert torch.equal(quantize(levels, bits), levels)
    assert torch.equal(torch.autograd.grad(levels.sum(), values)[0], torch.ones(500))


def test_two_bit_weights_take_four_values():
    assert quantize_weights(torch.randn(500), 2).unique().tolist() == pytest.approx([-1, -1 / 3, 1 / 3, 1])


def test_a_convolution_clips_and_quantises_its_input():
    convolution = Convolution(1, 1, (2, 2))
    convolution.weight.data.fill_(0.1)
    x = torch.tensor([-1, 0.1, 0.4, 0.6, 7]).view(5, 1, 1, 1)
    assert convolution(x).flatten().tolist() == pytest.approx([0, 0, 1 / 3, 2 / 3, 1])


def test_the_first_member_has_full_precision():
    model = EMPIR(members=4).build(Task(3, 32, 32, 10))
    bits = [{layer.bits for layer in member if isinstance(layer, Convolution)} for member in model.members]
    assert bits == [{None}, {(4, 2)}, {(2, 2)}, {(4, 2)}]


def test_two_hesitant_members_outvote_a_certain_one_and_a_tie_goes_to_full_precision():
    votes = torch.tensor([[0, 9], [5, 1], [5, 2]])
    confidence = torch.tensor([[1e4, 1e-3], [1e-3, 1e4], [1e-3, 1e4]])
    scores = VotingEnsemble([]).combine(confidence[..., None] * functional.one_hot(votes, 10))
    assert scores.argmax(1).tolist() == [5, 9]


@pytest.mark.parametrize("members", [2, 3, 4, 7])
@pytest.mark.parametrize("classes", [2, 4, 200])
def test_scores_are_finite_and_elect_the_plurality(members, classes):
    logits = torch.randn(members, 200, classes) * 10 ** torch.empty(members, 200, 1).uniform_(-3, 4)
    scores = VotingEnsemble([]).combine(logits)
    assert scores.isfinite().all()
    assert scores.argmax(1).tolist() == [max(votes, key=votes.count) for votes in logits.argmax(2).T.tolist()]


def test_forward_has_the_gradient_of_the_mean_probability_of_all_members():
    model, x = VotingEnsemble(Linear(seed=seed) for seed in range(3)), torch.rand(8, 1, 6, 6, requires_grad=True)
    expected = model.member_logits(x).softmax(2).mean(0).log()
    assert torch.allclose(model.surrogate(x), expected, atol=1e-5)
    ours, wanted = (torch.autograd.grad(scores[:, 3].sum(), x)[0] for scores in (model(x), expected))
    assert torch.allclose(ours, wanted, atol=1e-5)


def test_refuses_images_too_small_for_three_poolings():
    assert EMPIR().build(Task(1, 15, 23, 10))(torch.rand(2, 1, 15, 23)).shape == (2, 10)
    with pytest.raises(UserError, match="at least 15 x 15"):
        EMPIR().build(Task(1, 14, 28, 10))
