from itertools import combinations

import pytest
import torch
from torch.nn import functional

from helpers import Linear
from rvbench.core.model import Ensemble
from rvbench.defenses.ensembles.trs import TRS, loss_and_gradients, roughness, similarity
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.stage import Batch


def batch_of(epoch=0):
    return Batch(0.25 + 0.5 * torch.rand(8, 1, 6, 6), torch.arange(8), epoch, 0, 1, 0, 0)


def linear_ensemble(members=3):
    return Ensemble(Linear(seed=seed) for seed in range(members))


def test_similarity_of_identical_opposite_and_orthogonal_gradients():
    batch = batch_of()
    _, gradients = loss_and_gradients(Ensemble([Linear()] * 3), batch.x, batch.y)
    assert similarity(gradients).item() == pytest.approx(1)
    assert similarity(torch.stack([gradients[0], -gradients[0]])).item() == pytest.approx(1)
    assert similarity(torch.eye(4)[:, None]) == 0


@pytest.mark.parametrize("members", [2, 4])
@pytest.mark.parametrize("search_steps", [0, 6])
def test_loss_and_its_gradient_match_the_closed_form_of_linear_members(members, search_steps, monkeypatch):
    model, batch, rough = linear_ensemble(members), batch_of(), torch.rand(8, 1, 6, 6)
    monkeypatch.setattr(TRS, "rough_points", lambda *_: rough)

    def gradients(x):
        return [
            (member(x).softmax(1) - functional.one_hot(batch.y, 10)) @ member.weight / 8 for member in model.members
        ]

    cosines = [(a * b).sum(1) / a.norm(dim=1) / b.norm(dim=1) for a, b in combinations(gradients(batch.x), 2)]
    lengths = torch.stack(gradients(rough if search_steps else batch.x)).norm(dim=2)
    expected = sum(functional.cross_entropy(member(batch.x), batch.y) for member in model.members)
    expected = expected + 40 * torch.stack(cosines).abs().mean() + 2.5 * 2 * lengths.square().mean()
    loss = TRS(members=members, search_steps=search_steps).loss(model, batch)
    assert torch.allclose(loss, expected)
    weight = model.members[0].weight
    assert torch.allclose(torch.autograd.grad(loss, weight)[0], torch.autograd.grad(expected, weight)[0], atol=1e-5)


@pytest.mark.parametrize(("epoch", "radius"), [(0, 0.01), (60, 0.02)])
def test_the_search_roughens_half_the_batch_within_a_growing_radius(epoch, radius):
    model, batch = linear_ensemble(), batch_of(epoch)
    points = TRS().rough_points(model, batch)
    before, after = (roughness(loss_and_gradients(model, x, batch.y)[1]) for x in (batch.x, points))
    assert torch.equal(points[:4], batch.x[:4])
    assert (points - batch.x).abs().max().item() == pytest.approx(radius, abs=1e-6)
    assert (after[4:] > before[4:]).all()


@pytest.mark.parametrize("arch", ["resnet_mini", "vit_mini"])
def test_the_regularisers_alone_reach_every_member(arch):
    model, batch = TRS(arch=arch).build(Task(1, 6, 6, 10)), batch_of()
    _, gradients = loss_and_gradients(model, batch.x, batch.y)
    first_weights = [next(member.parameters()) for member in model.members]
    for term in (similarity(gradients), roughness(gradients).mean()):
        assert all(gradient.any() for gradient in torch.autograd.grad(term, first_weights, retain_graph=True))
