import pytest
import torch
from torch import nn

from helpers import Linear, refusal
from rvbench.core.errors import UserError
from rvbench.defenses.ensembles.ecoc import ECOC, CodeEnsemble, hadamard_code
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.stage import Batch


def linear_ensemble():
    return CodeEnsemble((Linear(classes=8, seed=seed) for seed in range(4)), hadamard_code(10, 32))


@pytest.mark.parametrize("bits", [16, 32, 256])
def test_distinct_codewords_have_inner_product_zero_or_minus_two(bits):
    code = hadamard_code(bits, bits)
    assert set((code @ code.T)[~torch.eye(bits, dtype=torch.bool)].tolist()) == {0, -2}
    assert (code.sum(0).abs() < bits).all()


@pytest.mark.parametrize(
    ("classes", "members", "bits"), [(2, 4, 32), (10, 4, 32), (32, 5, 32), (100, 3, 128), (200, 4, 256)]
)
def test_corrects_just_under_a_quarter_of_the_bits(classes, members, bits):
    model = ECOC.create("quick", members=members).build(Task(1, 8, 8, classes))
    length = model.code.shape[1]
    assert bits <= length < bits + members
    # The worst case: every flip moves towards the next class's codeword.
    differs = model.code != model.code.roll(1, 0)
    flipped = differs & (differs.cumsum(1) < bits // 4)
    logits = (20 * torch.where(flipped, -model.code, model.code)).view(classes, members, -1).transpose(0, 1)
    assert torch.equal(model.combine(logits).argmax(1), torch.arange(classes))


def test_forward_decodes_as_the_authors_do_and_the_surrogate_need_not():
    model, x = linear_ensemble(), torch.rand(300, 1, 6, 6)
    bits = torch.cat([member(x) for member in model.members], 1)
    scores = (bits.tanh() @ model.code.T).relu() + 1e-6
    assert torch.equal(scores.gather(1, model(x).argmax(1, keepdim=True))[:, 0], scores.amax(1))
    assert torch.allclose(model.surrogate(x), bits @ model.code.T / 8, atol=1e-5)
    assert (model.surrogate(x).argmax(1) != model(x).argmax(1)).any()


def test_loss_is_the_sum_of_each_members_mean_hinge():
    model, x, y = linear_ensemble(), torch.rand(5, 1, 6, 6), torch.arange(5)
    parts = zip(model.members, model.code[y].chunk(4, 1), strict=True)
    expected = sum((1 - wanted * member(x)).clamp_min(0).mean() for member, wanted in parts)
    assert torch.allclose(ECOC(noise=0, rotation=0, blend=0).loss(model, Batch(x, y, 0, 0, 1, 0, 0)), expected)


def test_each_distortion_has_its_size():
    grey = torch.full((64, 1, 9, 9), 0.5)
    assert ECOC(rotation=0, blend=0).distort(grey).std().item() == pytest.approx(0.032, rel=0.05)
    blended = ECOC(noise=0, rotation=0).distort(torch.tensor([0.0, 1.0]).view(2, 1, 1, 1))
    assert blended.flatten().tolist() == pytest.approx([0.032, 0.968])
    ramp = torch.linspace(0.1, 0.9, 9).expand_as(grey)
    turned = ECOC(noise=0, blend=0).distort(ramp)[:, 0]
    degrees = torch.atan2(turned[:, 5, 4] - turned[:, 4, 4], turned[:, 4, 5] - turned[:, 4, 4]).rad2deg()
    assert 12 < degrees.abs().max() <= 15


def test_the_published_network_has_a_head_for_each_bit():
    member = ECOC().build(Task(3, 32, 32, 10)).members[0]
    assert len(member.heads) == 8
    assert [layer.out_channels for layer in member.trunk if isinstance(layer, nn.Conv2d)] == [32] * 3 + [64] * 3 + [
        128
    ] * 3


@pytest.mark.parametrize(("setting", "value"), [("bits", 24), ("bits", 0), ("blend", 0.5), ("arch", "eco")])
def test_refuses_bad_settings(setting, value):
    with pytest.raises(UserError, match=setting):
        ECOC.create(**{setting: value}).build(Task(1, 8, 8, 10))


def test_transfer_says_that_the_members_are_not_classifiers():
    assert "members of ecoc are not classifiers" in refusal("transfer", "--ensemble", "ecoc", "--no-train")
