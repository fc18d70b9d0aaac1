import pytest
import torch
from torch import nn
from torch.nn import functional

from rvbench.defenses.ensembles.dverge import DVERGE
from rvbench.defenses.networks.layers import Network, Task
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.stage import Batch

TASK = Task(1, 8, 8, 10)


class Pixels(Network):
    """Every layer shows the image itself."""

    def __init__(self):
        super().__init__()
        self.head = nn.Identity()

    def layer_outputs(self, x):
        return [x]

    def features(self, x):
        return x.flatten(1)


def batch_of(epoch=0, step=0):
    return Batch(torch.rand(6, 1, 8, 8), torch.arange(6), epoch, step, 1, 0, 0)


def test_distilling_pixels_moves_each_to_the_edge_of_the_ball_nearest_the_donor():
    x, donors = torch.full((6, 1, 8, 8), 0.5), torch.randint(2, (6, 1, 8, 8)).float()
    for epoch in range(6):
        assert torch.allclose(DVERGE().distill(Pixels(), x, donors, batch_of(epoch)), 0.43 + 0.14 * donors, atol=1e-6)


@pytest.mark.parametrize("layer", range(6))
def test_distilling_follows_the_momentum_rule_at_the_drawn_layer(layer, monkeypatch):
    monkeypatch.setattr(DVERGE, "layer", lambda *_: layer)
    defense, batch, donors = DVERGE(arch="resnet_mini", distill_steps=4), batch_of(), torch.rand(6, 1, 8, 8)
    member = defense.build(TASK).members[0].eval()

    def features(x):
        return [*member.layer_outputs(x), member(x)][layer]

    point, velocity = batch.x, 0
    for _ in range(4):
        point = point.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(functional.mse_loss(features(point), features(donors)), point)
        velocity = velocity + gradient / gradient.abs().sum((1, 2, 3), keepdim=True)
        point = (point - 0.007 * velocity.sign()).clamp(0, 1)
    assert torch.allclose(defense.distill(member, batch.x, donors, batch), point, atol=1e-6)


def test_the_layer_is_drawn_once_an_epoch_among_all_layers_and_the_logits():
    assert {DVERGE().layer(3, batch_of(epoch)) for epoch in range(40)} == {0, 1, 2, 3}
    assert len({DVERGE().layer(3, batch_of(0, step)) for step in range(40)}) == 1
    assert len({DVERGE(new_layer_every="batch").layer(3, batch_of(0, step)) for step in range(40)}) == 4


@pytest.mark.parametrize("members", [2, 4])
def test_each_member_trains_on_the_images_of_the_others_only(members, monkeypatch):
    defense, batch = DVERGE.create("quick", members=members), batch_of()
    model = defense.build(TASK)
    distilled = {member: torch.rand_like(batch.x) for member in model.members}
    monkeypatch.setattr(DVERGE, "distill", lambda self, member, *_: distilled[member])
    pairs = [(member, other) for member in distilled for other in distilled if other is not member]
    expected = sum(functional.cross_entropy(member(distilled[other]), batch.y) for member, other in pairs)
    assert torch.allclose(defense.diversity_loss(model, Split(batch.x, batch.y), batch), expected)


@pytest.mark.parametrize("arch", ["resnet_mini", "vit_mini"])
@pytest.mark.parametrize(("attack_steps", "weight", "multiple"), [(0, 1, 2), (1, 2, 5)])
def test_without_a_radius_the_loss_is_a_multiple_of_the_clean_one(arch, attack_steps, weight, multiple):
    settings = {"arch": arch, "attack_steps": attack_steps, "diversity_weight": weight}
    defense, batch = DVERGE.create("quick", distill_eps=0, train_eps=0, **settings), batch_of()
    model = defense.build(TASK)
    clean = sum(functional.cross_entropy(member(batch.x), batch.y) for member in model.members)
    assert torch.allclose(defense.loss(model, batch), clean)
    assert torch.allclose(defense.diversity_loss(model, Split(batch.x, batch.y), batch), multiple * clean)
