"""The checkable properties of each detection method."""

import math

import pytest
import torch
from sklearn import svm
from sklearn.linear_model import LogisticRegression

from helpers import Linear, linear_problem
from rvbench.core.errors import UserError
from rvbench.defenses.detectors import detectors, features, gat, jtla, nic
from rvbench.defenses.networks import network
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split

TASK = Task(1, 6, 6, 3)


@torch.no_grad()
def odds_on_noise(n=90, **settings):
    model, x, y = linear_problem(classes=3, n=n)
    odds = detectors["odds"](**{"noise_scale": 0.2, "noise_draws": 4, **settings})
    scorer = odds.scorer(TASK, model)
    torch.manual_seed(1)
    odds.fit(scorer, model, Split(x, y))
    torch.manual_seed(1)
    return scorer, model, x, y


@torch.no_grad()
def test_odds_statistics_are_standard_within_each_class_of_the_fitting_set():
    scorer, model, x, y = odds_on_noise()
    standardized = scorer.standardized(*scorer.shifts(model, x))
    assert standardized.shape == (90, 9, 3)
    for label in range(3):
        others = standardized[y == label][:, :, torch.arange(3) != label]
        assert others.mean(0).abs().max() < 1e-4 and (others.std(0) - 1).abs().max() < 1e-4


@torch.no_grad()
def test_odds_ignores_what_is_added_to_all_logits():
    scorer, model, x, _ = odds_on_noise()
    plain = scorer(model, x)[1]
    torch.manual_seed(1)
    assert torch.allclose(scorer(lambda x: model(x) + x.square().mean((1, 2, 3))[:, None], x)[1], plain, atol=1e-3)


def test_odds_deviation_is_that_of_the_mean_over_draws():
    scorer, model, _, _ = odds_on_noise(n=1500, noise="gaussian", noise_scale=0.01, noise_draws=16)
    expected = 0.01 * (model.weight[1] - model.weight[0]).norm().item() / math.sqrt(16)
    assert scorer.deviation[0, 0, 1].item() == pytest.approx(expected, rel=0.12)


@torch.no_grad()
def test_odds_mirrored_noise_cancels_on_a_linear_model():
    scorer, model, x, _ = odds_on_noise(noise_scale=0.01)
    assert scorer.shifts(model, x, mirrored=True)[1].abs().max() < 1e-5 < scorer.shifts(model, x)[1].abs().mean()


def test_odds_refuses_a_class_without_three_images():
    with pytest.raises(UserError, match="needs 3 images"):
        odds_on_noise(n=5)


def test_nic_svm_equals_scikit_learns_and_keeps_a_gradient_far_away():
    points, queries = torch.randn(200, 5), 2 * torch.randn(50, 5)
    ours = nic.OneClassSVM()
    ours.fit(points, nu=0.1)
    expected = svm.OneClassSVM(nu=0.1, gamma="scale").fit(points).decision_function(queries)
    assert torch.allclose(ours(queries), torch.tensor(expected).float(), atol=1e-3)
    far = torch.full((1, 5), 100.0, requires_grad=True)
    assert (torch.autograd.grad(ours.log_density(far).sum(), far)[0] < -1).all()


@pytest.mark.parametrize("present", [[0, 1, 2, 3], [0, 1, 3], [1, 3]])
def test_nic_probe_equals_scikit_learns_whichever_classes_are_present(present):
    y = torch.tensor(present).repeat(30)
    points = torch.randn(len(y), 4) + torch.eye(4)[y]
    probe = nic.Probe()
    probe.fit(points, y, 4)
    expected = LogisticRegression().fit(points.numpy(), y.numpy()).predict_proba(points.numpy())
    assert torch.allclose(probe(points)[:, present], torch.tensor(expected).float(), atol=1e-4)


def test_nic_reduces_a_wide_layer_to_its_principal_components():
    points = torch.randn(100, 3) @ torch.randn(3, 20)
    wide, narrow = nic.Standardize(), nic.Standardize()
    wide.fit(points, 20), narrow.fit(points, 3)
    assert narrow(points).shape == (100, 3)
    assert torch.allclose(torch.pdist(narrow(points)), torch.pdist(wide(points)), atol=1e-3)


def test_jtla_statistic_by_hand_and_never_negative():
    shares = torch.tensor([[[0.5, 0.25, 0.25]]])
    statistics = jtla.multinomial_statistic(torch.tensor([[[4.0, 2, 2]], [[0.0, 8, 0]]]), shares)
    assert statistics.flatten().tolist() == pytest.approx([0, 8 * math.log(4)], abs=1e-5)
    counts = torch.randint(1, 9, (50, 4, 3)).float()
    assert jtla.multinomial_statistic(counts, torch.randn(3, 4, 3).softmax(-1)).min() > -1e-5


def test_jtla_p_values_equal_a_naive_count_and_never_rise():
    statistics, null = torch.randint(8, (20, 3)).float(), torch.randint(7, (40, 3)).float()
    expected = [
        [((null[:, i] >= t[i]) & (null[:, j] >= t[j])).float().mean() for i in range(3) for j in range(i, 3)]
        for t in statistics
    ]
    p = jtla.p_values(statistics, null)
    assert torch.allclose(p, torch.tensor(expected)) and p.min() == 1e-16
    assert (jtla.p_values(statistics + 1, null) <= p).all()


@pytest.mark.parametrize("fusion, of_two", [("fisher", 0.125), ("harmonic", 1 / 3)])
def test_jtla_fusion(fusion, of_two):
    assert jtla.fuse(torch.tensor([0.3]), fusion).exp() == pytest.approx(0.3)
    assert jtla.fuse(torch.tensor([0.5, 0.25]), fusion).exp() == pytest.approx(of_two)


def test_jtla_shares_include_the_prior():
    test = jtla.CountTest("fisher")
    test.fit(torch.tensor([[[4.0, 0]], [[3.0, 1]], [[0.0, 4]]]), torch.tensor([0, 0, 1]))
    assert test.shares.flatten().tolist() == pytest.approx([7.95 / 9, 1.05 / 9, 0.05 / 5, 4.95 / 5])


def test_jtla_fitting_points_do_not_count_themselves():
    assert jtla.neighbour_count(10_000) == 40
    assert (jtla.nearest_others(torch.randn(30, 4), 29) != torch.arange(30)[:, None]).all()


def test_jtla_projection_keeps_the_directions_that_neighbours_share():
    # Two far clusters along the first axis, and noise in 15 others, more than 10 neighbours can rebuild.
    points = torch.randn(300, 16)
    points[:, 0] = 5 * (torch.arange(300) % 2 * 2 - 1)
    projected = points @ jtla.neighbourhood_preserving_axes(points, 4)
    assert torch.cosine_similarity(projected[:, 0], points[:, 0], dim=0).abs() > 0.99


def test_gat_pairs_each_class_with_as_many_images_of_other_classes():
    y = torch.randint(4, (60,))
    rows, claimed = gat.impostors(y)
    assert (y[rows] != claimed).all() and torch.equal(claimed.bincount(), y.bincount())


def test_gat_loss_on_a_linear_model_keeps_positives_clean_and_attacks_negatives():
    model, eps = Linear(classes=2), 0.03
    x, y = 0.25 + 0.5 * torch.rand(8, 1, 6, 6), torch.arange(8) % 2
    detector = detectors["gat"](train_eps=eps, attack_steps=2, attack_step_size=1)
    logits, reach = model(x).detach(), eps * model.weight.detach().abs().sum(1)
    softplus = torch.nn.functional.softplus
    expected = sum(
        torch.cat([softplus(-logits[y == c, c]), softplus(logits[y != c, c] + reach[c])]).mean() for c in range(2)
    )
    assert detector.loss(gat.ClassScorer(model, 2), x, y).item() == pytest.approx(expected.item(), rel=1e-4)


@torch.no_grad()
def test_gat_score_depends_on_the_predicted_classes_network_alone():
    model, x, y = linear_problem(classes=3)
    scorer = gat.ClassScorer(model, 3)
    assert torch.allclose(scorer(model, x)[1], -model(x).amax(1), atol=1e-5)
    before = scorer(model, x)[1]
    scorer.networks[1].weight.add_(1)
    assert torch.equal(scorer(model, x)[1] != before, y == 1)


def test_gat_batch_norm_stays_in_evaluation_mode():
    assert not any(module.training for module in gat.ClassScorer(network("resnet_mini", TASK), 3).train().modules())


@pytest.mark.parametrize("map_input, reads_guide", [("bias", True), ("sum", True), ("none", False)])
@torch.no_grad()
def test_mae_det_reads_the_guide_unless_that_is_ablated(map_input, reads_guide):
    model, x, _ = linear_problem(classes=3)
    scorer = detectors["mae_det"].create("quick", map_input=map_input).scorer(TASK, model)
    before = scorer(model, x)[1]
    scorer.guide.first.weight.normal_()
    assert torch.equal(scorer(model, x)[1], before) != reads_guide


def test_maps_are_pooled_to_a_size_that_does_not_divide_on_mps():
    class OnMPS(torch.Tensor):
        is_mps = True

        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            assert function is not torch.nn.functional.adaptive_avg_pool2d, "input sizes must be divisible"
            result = super().__torch_function__(function, types, arguments, keywords)
            return result.as_subclass(torch.Tensor) if function is torch.Tensor.cpu else result

    maps = torch.arange(5.0).expand(1, 1, 1, 5)
    assert features.pooled(maps.as_subclass(OnMPS), 2).flatten().tolist() == [1.0, 3.0]
