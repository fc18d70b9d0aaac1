import copy
from functools import partial

import pytest
import torch
from torch.nn import functional

from helpers import linear_problem
from rvbench.core.threat import Threat, per_image
from rvbench.defenses import defenses
from rvbench.defenses.adversarial.awp import perturbed_loss, weight_perturbation
from rvbench.defenses.adversarial.strategy import AttackPlan, Strategy, planned_attack
from rvbench.defenses.networks import network
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.stage import Batch, TrainingContext

TASK = Task(1, 6, 6, 10)
OPTIONS = [[0.5, 1.0, 2.0], [0.25, 0.5], [1, 2, 3, 4]]


def batch_of(x, y, epoch=0, step=0, lr=0.1):
    return Batch(x, y, epoch, step, steps=3, progress=0.5, lr=lr)


def problem(arch):
    x, y = torch.rand(8, 1, 6, 6), torch.randint(10, (8,))
    return network(arch, TASK), x, y, partial(functional.cross_entropy, target=y)


def stage_of(model, **settings):
    return defenses["las_awp"].create("quick", **settings).stages(model, TrainingContext(TASK, None, None, None))[0]


@pytest.mark.parametrize("arch", ["vit_mini", "resnet_mini"])
def test_perturbation_has_relative_length_gamma_on_matrices_only_and_raises_the_loss(arch):
    model, x, _, criterion = problem(arch)
    steps, weights = weight_perturbation(model, x, criterion, 0.01), dict(model.named_parameters())
    assert set(steps) == {name for name, w in weights.items() if w.ndim > 1}
    for name, step in steps.items():
        assert (step.norm() / weights[name].norm()).item() == pytest.approx(0.01, rel=1e-4)
    assert perturbed_loss(model, x, criterion, 0.01) > perturbed_loss(model, x, criterion, 0) == criterion(model(x))


@pytest.mark.parametrize("arch", ["vit_mini", "resnet_mini"])
def test_perturbed_loss_equals_adding_the_perturbation_and_taking_it_away(arch):
    model, x, _, criterion = problem(arch)
    moved, before = copy.deepcopy(model), copy.deepcopy(list(model.parameters()))
    for name, step in weight_perturbation(copy.deepcopy(model), x, criterion, 0.01).items():
        moved.get_parameter(name).data += step
    criterion(moved(x)).backward()
    perturbed_loss(model, x, criterion, 0.01).backward()
    torch.testing.assert_close([w.grad for w in model.parameters()], [w.grad for w in moved.parameters()])
    torch.testing.assert_close(list(model.buffers()), list(moved.buffers()))
    torch.testing.assert_close(list(model.parameters()), before, rtol=0, atol=0)


def test_each_image_gets_its_own_radius_step_size_and_step_count():
    model, x, y = linear_problem(classes=2)
    plan, _ = Strategy(OPTIONS, TASK, None)(x)
    threat = Threat("linf", 0.1)
    with torch.random.fork_rng():
        expected = threat.random_point(x) - x
    direction = (model.weight[1 - y] - model.weight[y]).sign().view_as(x).detach()
    for row, (radius, size, steps) in enumerate(zip(*plan, strict=True)):
        for _ in range(int(steps)):
            expected[row] = (expected[row] + 0.1 * size * direction[row]).clamp(-0.1 * radius, 0.1 * radius)
    torch.testing.assert_close(planned_attack(model, x, y, threat, plan) - x, expected)


def test_search_stays_in_each_radius_and_training_examples_in_train_eps():
    model, x, y = linear_problem()
    x = x.round()
    plan = AttackPlan(torch.linspace(0.5, 2, len(x)), torch.ones(len(x)), torch.full((len(x),), 4))
    defense = defenses["las_awp"](train_eps=0.1)
    points = planned_attack(model, x, y, defense.threat, plan)
    assert points.min() >= 0 and points.max() <= 1
    torch.testing.assert_close(per_image(defense.threat.distance(points, x)), per_image(0.1 * plan.radius))
    examples = defense.examples(model, batch_of(x, y), plan)
    torch.testing.assert_close(defense.threat.distance(examples, x), 0.1 * plan.radius.clamp(max=1))


def test_plans_are_drawn_with_the_probabilities_of_the_heads():
    strategy = Strategy(OPTIONS, TASK, "resnet_mini")
    chances = torch.tensor([0.7, 0.2, 0.1, 0.5, 0.5, 0, 0, 0, 1])
    strategy.network.head.weight.data.zero_()
    strategy.network.head.bias.data = chances.log()
    plan, log_probability = strategy(torch.rand(2000, 1, 6, 6))
    picked = torch.cat([field[:, None] == torch.tensor(values) for field, values in zip(plan, OPTIONS, strict=True)], 1)
    torch.testing.assert_close(picked.float().mean(0), chances, atol=0.04, rtol=0)
    torch.testing.assert_close(log_probability.exp(), torch.where(picked, chances, 1).prod(1))


def test_uniform_control_has_no_weights_and_draws_the_published_ranges_evenly():
    model, x, y = linear_problem()
    stage = stage_of(model, strategy="uniform", min_attack_steps=8, max_attack_steps=16)
    assert stage.loss(batch_of(x, y)).isfinite() and not stage.extras.state_dict()
    plan, _ = stage.extras(torch.zeros(5000, 1, 6, 6))
    for drawn, values in [
        (8 * plan.radius, range(7, 16)),
        (8 * plan.step_size, range(2, 6)),
        (plan.steps, range(8, 17)),
    ]:
        seen, counts = drawn.unique(return_counts=True)
        assert seen.tolist() == list(values)
        assert counts.min() > 0.85 * 5000 / len(values)


def test_a_positive_reward_makes_the_sampled_plan_likelier():
    strategy, x = Strategy(OPTIONS, TASK, "resnet_mini"), torch.rand(16, 1, 6, 6)
    with torch.random.fork_rng():
        plan, before = strategy(x)
    strategy.reinforce(before, torch.tensor(2.0), lr=1e-4)
    same_plan, after = strategy(x)
    torch.testing.assert_close(same_plan, plan)
    assert after.sum() > before.sum()


def test_a_strategy_update_leaves_the_classifier_untouched():
    model, x, y, _ = problem("resnet_mini")
    strategy, before = Strategy(OPTIONS, TASK, "resnet_mini"), copy.deepcopy(model.state_dict())
    defenses["las_awp"]().update_strategy(model, strategy, batch_of(x, y))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert all(w.grad is None and w.requires_grad for w in model.parameters())


def test_the_weights_are_perturbed_only_once_the_warm_up_is_over():
    model, x, y, _ = problem("vit_mini")

    def halfway_loss(**settings):
        torch.manual_seed(0)
        return stage_of(model, strategy="uniform", **settings).loss(batch_of(x, y))

    assert halfway_loss(gamma=0.0) == halfway_loss(awp_warmup=0.6) < halfway_loss(awp_warmup=0.5) == halfway_loss()


def test_the_strategy_learns_once_every_so_many_batches_across_epochs():
    model, x, y = linear_problem(n=8)
    stage, changed = stage_of(model, strategy_every=2), []
    for index in range(6):
        before = stage.extras.network.head.bias.clone()
        stage.loss(batch_of(x, y, *divmod(index, 3)))
        changed.append(not torch.equal(before, stage.extras.network.head.bias))
    assert changed == [True, False] * 3


def test_reward_adds_the_loss_and_both_accuracies_after_a_smoothed_step():
    model, x, y = linear_problem(classes=2)
    y[:16] = 1 - y[:16]
    x_adv = x + 0.02 * torch.randn_like(x)
    settings = {"optimizer": "sgd", "weight_decay": 0.0, "clip_norm": 0.0, "gamma": 0.0, "train_eps": 0.02}
    defense = defenses["las_awp"](robust_reward=4, clean_reward=2, **settings)
    stepped = copy.deepcopy(model)
    smoothed = functional.cross_entropy(stepped(x_adv), 0.3 + 0.4 * functional.one_hot(y))
    stepped.weight.data -= 30 * torch.autograd.grad(smoothed, stepped.weight)[0]
    robust, clean = (stepped.exactly_robust(x, y, eps).float().mean() for eps in (0.02, 0))
    assert 0 < robust < clean != 0.75
    expected = functional.cross_entropy(model(x_adv), y) + 4 * robust + 2 * clean
    torch.testing.assert_close(defense.reward(model, x_adv, batch_of(x, y, lr=30)), expected)
