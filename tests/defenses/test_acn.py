import math

import pytest
import torch
from torch.nn import functional

from rvbench.core.model import log_mean_probability
from rvbench.defenses import defenses
from rvbench.defenses.ensembles.acn import contrastive_loss, diversity_loss
from rvbench.defenses.ensembles.vanilla import classification_loss
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.stage import Batch

Y = torch.tensor([0, 1, 0, 2, 1])


def naive(latents, term):
    """The outer sums that Eq. 2 and 3 share; `term` gets one positive's cosine and those of all negatives."""
    total = 0.0
    for m, member in enumerate(latents):
        for i, anchor in enumerate(member):
            others = [
                (Y[j] == Y[i], functional.cosine_similarity(anchor, point, 0).item())
                for other, points in enumerate(latents)
                if other != m
                for j, point in enumerate(points)
            ]
            positives, negatives = ([cosine for same, cosine in others if same == wanted] for wanted in (True, False))
            total += sum(term(positive, negatives) for positive in positives) / len(positives)
    return total / (len(latents) * len(Y))


@pytest.mark.parametrize("members", [2, 3, 4])
def test_equations_1_to_3(members):
    latents = torch.randn(members, 5, 6)

    def eq_2(positive, negatives):
        return -math.log(math.exp(positive / 0.07) / sum(math.exp(each / 0.07) for each in [*negatives, positive]))

    eq_1 = sum(-latents[m, i].softmax(0)[Y[i]].log() for m in range(members) for i in range(5)) / (5 * members)
    assert classification_loss(latents, Y).item() == pytest.approx(eq_1.item())
    assert contrastive_loss(latents, Y, 0.07).item() == pytest.approx(naive(latents, eq_2), rel=1e-5)
    assert diversity_loss(latents, Y).item() == pytest.approx(naive(latents, lambda positive, _: positive), abs=1e-6)


def test_zero_latents_and_a_single_class_keep_gradients_finite():
    latents = torch.zeros(3, 5, 4, requires_grad=True)
    for y in (Y, torch.zeros_like(Y)):
        (contrastive_loss(latents, y, 0.07) + diversity_loss(latents, y)).backward()
    assert latents.grad.isfinite().all()


@pytest.mark.parametrize("name", ["acn", "acn_advt"])
def test_each_loss_moves_only_its_own_parameters(name):
    defense = defenses[name].create("quick")
    model = defense.build(Task(1, 12, 12, 3))
    moved = []
    for loss in defense.losses(model, Batch(torch.rand(5, 1, 12, 12), Y, 0, 0, 1, 0.0, 0.1)):
        model.zero_grad()
        loss.backward(retain_graph=True)
        names = [key for key, weights in model.named_parameters() if weights.grad is not None]
        moved.append({"projector" if "projector" in key else "head" if "head" in key else "extractor" for key in names})
    assert moved == [{"head", "extractor"}, {"projector"}, {"extractor"}]


def test_each_member_trains_on_its_own_examples():
    defense = defenses["acn_advt"].create("quick", "fashion")
    model, x = defense.build(Task(1, 12, 12, 3)).eval(), torch.rand(5, 1, 12, 12)
    inputs = defense.member_inputs(model, Batch(x, Y, 0, 0, 1, 0.0, 0.1))
    assert (defense.attack_steps, defense.diversity_weight) == (5, 0.2)
    for own, member in enumerate(model.members):
        assert (inputs[own] - x).abs().max() == pytest.approx(0.1, abs=1e-6)
        assert torch.stack([functional.cross_entropy(member(points), Y) for points in inputs]).argmax() == own


def test_the_vote_is_the_mean_probability_even_when_it_underflows():
    logits = torch.randn(3, 4, 5)
    torch.testing.assert_close(log_mean_probability(logits).exp(), logits.softmax(2).mean(0))
    assert log_mean_probability(torch.tensor([[[0.0, -500.0]], [[0.0, -900.0]]]))[0, 1] == pytest.approx(
        -500 - math.log(2)
    )


@pytest.mark.parametrize(("family", "widths"), [("fashion", [64, 64, 64, 32]), ("", [512, 512, 256, 64])])
def test_projector_sizes_of_the_paper(family, widths):
    with torch.device("meta"):
        layers = defenses["acn"].create("paper", family).build(Task(3, 32, 32, 10)).projector[::2]
    assert [layers[0].in_features, *(layer.out_features for layer in layers)] == widths
