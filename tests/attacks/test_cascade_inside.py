"""Models that hide a linear classifier in other ways than those of `MASKS`, so that the right figure is known."""

import copy

import pytest
import torch
from masking import Noisy, Wrapped
from torch import nn
from torch.ao import quantization
from torch.nn import functional

import rvbench
from helpers import Linear, codes, linear_problem
from rvbench.attacks.gradients.candidates import candidate_views
from rvbench.attacks.gradients.repair import Repair
from rvbench.core.target import Target


def used(result):
    """The kinds of view that the search went through."""
    return codes(result.notes) - {"settling"}


CLAMPS = {
    "clamp": lambda model, x: model(x.clamp(0, 1)),
    "in place": lambda model, x: model(x.clamp_(0, 1)),
    "two ReLUs": lambda model, x: model(1 - (1 - x.relu()).relu()),
    "after scaling": lambda model, x: model((functional.hardtanh(2 * x - 1) + 1) / 2),
    "after rounding": lambda model, x: model((x * 255).round().clamp(0, 255) / 255),
}


@pytest.mark.parametrize("clamp", CLAMPS)
def test_exact_where_the_gradient_dies_on_black_and_white_pixels(clamp):
    model, x = Linear(), (torch.rand(100, 1, 6, 6, generator=torch.Generator().manual_seed(0)) > 0.5).float()
    y = model(x).argmax(1)
    result = rvbench.evaluate(Wrapped(model, CLAMPS[clamp]), (x, y), eps=12 / 255)
    assert torch.equal(result.robust, model.exactly_robust(x, y, 12 / 255))
    (gradient,) = torch.autograd.grad(CLAMPS[clamp](model, 1 * x.requires_grad_())[:, 0].sum(), x)
    # Older releases of torch let the gradient through a clamp's own bounds.
    assert bool(used(result) & {"inset", "repaired"}) == (not gradient.all())
    assert "estimates" not in used(result)


def test_an_ordinary_network_has_one_view():
    network = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(64, 10)
    )
    model, (_, x, y) = Wrapped(network, lambda inner, x: inner((x - 0.4) / 0.2)).eval(), linear_problem(n=8)
    target = Target(model, num_classes=10)
    assert len(candidate_views(target, x, y)) == 1 and target.ledger.notes == []


@pytest.mark.parametrize("seed", range(2))
def test_fools_the_majority_of_an_ensemble_whose_members_are_sure(seed):
    """Each member sees pixels of its own, so the two that are easiest to fool can be fooled at once."""
    members = [Linear(2, seed=seed + 10 * index) for index in range(3)]
    _, x, _ = linear_problem(n=200, seed=seed)
    for index, member in enumerate(members):
        member.weight.data *= 1000 * (torch.arange(36) % 3 == index)
    model = rvbench.Ensemble(members)
    y = model(x).argmax(1)
    exact = sum(member.exactly_robust(x, y, 0.04).int() for member in members) >= 2
    assert 20 < exact.sum() < 150
    assert (rvbench.evaluate(model, (x, y), eps=0.04).robust != exact).sum() <= 1  # a member may be only nearly sure


def test_gives_up_the_member_that_opposes_the_others():
    first, second = Linear(2), Linear(2)
    second.weight.data *= 0.5
    opposed = Wrapped(Linear(2), lambda model, x: torch.tensor([1e4, 0.0]) - 50 * model(x))
    model, (_, x, _) = (
        rvbench.Ensemble([Wrapped(m, lambda m, x: 1e3 * m(x)) for m in (first, second)] + [opposed]),
        linear_problem(n=200),
    )
    x = x[first(x).argmax(1) == 0]
    y = torch.zeros(len(x), dtype=torch.long)
    assert torch.equal(rvbench.evaluate(model, (x, y), eps=0.03).robust, first.exactly_robust(x, y, 0.03))


class Voting(rvbench.Ensemble):
    def combine(self, member_logits):
        """The first member decides a tie."""
        votes = functional.one_hot(member_logits.argmax(2), member_logits.shape[2]).float()
        return votes.sum(0) + 0.5 * votes[0]


def test_splits_a_vote_between_two_wrong_classes():
    """The first member can be led to class 1 only, the second to class 2 only, and the third nowhere."""

    def member(index):
        def logits(_, x):
            lead = 1e3 * (x.flatten(1)[:, index::4].mean(1, keepdim=True) - 0.549)
            return torch.cat(
                [-x.flatten(1)[:, 3:4], *(lead if rival == index else 0 * lead - 60 for rival in (0, 1))], 1
            )

        return Wrapped(nn.Identity(), logits)

    data = torch.full((8, 1, 6, 6), 0.5), torch.zeros(8, dtype=torch.long)
    result = rvbench.evaluate(Voting(map(member, range(3))), data, eps=0.05)
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 3, padding=1), nn.Linear(16, 10)
        self.norm, self.join = nn.BatchNorm2d(4), torch.ao.nn.quantized.FloatFunctional()

    def forward(self, x):
        x = self.norm(self.first(x)).relu()
        return self.head(functional.avg_pool2d(self.join.add_relu(x, self.second(x)), 2).flatten(1))


def quantized(network, kind, x):
    if kind == "dynamic":
        return quantization.quantize_dynamic(network, {nn.Linear})
    model = nn.Sequential(quantization.QuantStub(), copy.deepcopy(network), quantization.DeQuantStub()).eval()
    model.qconfig = quantization.default_qconfig
    model = quantization.prepare(model)
    model(x)
    return quantization.convert(model)


@pytest.mark.filterwarnings("ignore")  # torch announces that these functions will move to another package
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_an_int8_network_gets_the_gradient_of_its_float_original(kind):
    torch.manual_seed(0)
    network, x = Residual().eval(), torch.rand(32, 1, 6, 6, requires_grad=True)
    model = quantized(network, kind, x.detach())
    with Repair(x, 10) as repair:
        logits = model(x)
    assert torch.equal(logits, model(x.detach())) and repair.repairs == {"int8 layers"}
    ours, original = (torch.autograd.grad(z[:, 0].sum(), x)[0].flatten() for z in (logits, network(x)))
    assert torch.cosine_similarity(ours, original, dim=0) > 0.95


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_an_int8_linear_model_is_no_more_robust_than_its_rounding_allows(kind):
    linear, x, y = linear_problem(n=100)
    network = nn.Sequential(nn.Flatten(), nn.Linear(36, 10))
    network[1].weight.data, network[1].bias.data = linear.weight.data, -0.5 * linear.weight.data.sum(1)
    result = rvbench.evaluate(quantized(network, kind, x), (x, y), eps=0.02)
    assert "repaired" in used(result)
    assert result.robust.any() and not (result.robust & ~linear.exactly_robust(x, y, 0.017)).any()


class Staircase(nn.Module):
    """Has a gradient only while it trains, and is opaque otherwise."""

    def forward(self, x):
        stepped = torch.bucketize(x.detach(), (torch.arange(255) + 0.5) / 255) / 255
        return x + (stepped - x).detach() if self.training else stepped


def test_finds_a_gradient_that_exists_only_in_training_mode():
    linear, x, _ = linear_problem(n=48)
    x = (x * 255).round() / 255
    y = linear(x).argmax(1)
    model = nn.Sequential(nn.Flatten(), nn.Dropout(), Staircase(), nn.BatchNorm1d(36, eps=1e-12), linear).eval()
    result = rvbench.evaluate(model, (x, y), eps=4 / 255)
    assert torch.equal(result.robust, linear.exactly_robust(x, y, 4 / 255))
    assert "surrogate" in used(result) and "estimates" not in used(result)
    assert not any(module.training for module in model.modules()) and not model[3].running_mean.any()


STEPS = {
    "comparison": lambda x: (x > 0.5).float(),
    "where": lambda x: torch.where(x <= 0.5, 0.0, 1.0),
    "integers": lambda x: (2 * x).long().clamp(max=1) * 1.0,
}


@pytest.mark.parametrize("step", STEPS)
def test_exact_behind_a_threshold_inside_the_network(step):
    linear, x, _ = linear_problem(2, n=64)
    model = Wrapped(linear, lambda inner, x: inner(STEPS[step](x.flatten(1))))
    y = model(x).argmax(1)
    worst = x + 0.03 * (linear.weight[1 - y] - linear.weight[y]).sign().view_as(x)
    result = rvbench.evaluate(model, (x, y), eps=0.03)
    assert torch.equal(result.robust, model(worst).argmax(1) == y) and "estimates" not in used(result)


def noisy_copies(x):
    return x + 0.03 * torch.randn(8, *x.shape)


VOTES = {
    "before the images": lambda m, x: m(noisy_copies(x).flatten(0, 1)).argmax(1).view(8, -1),
    "after the images": lambda m, x: m(noisy_copies(x).transpose(0, 1).flatten(0, 1)).argmax(1).view(-1, 8).T,
    "own axis": lambda m, x: ((noisy_copies(x).flatten(2) - 0.5) @ m.weight.T).argmax(2),
    "image by image": lambda m, x: torch.stack([m(noisy_copies(image)).argmax(1) for image in x], 1),
}


def worst_points(linear, x, y, eps):
    return x + eps * (linear.weight[1 - y] - linear.weight[y]).sign().view_as(x)


def mean_accuracy(model, points, y):
    return torch.stack([model(points).argmax(1) == y for _ in range(100)]).float().mean().item()


@pytest.mark.parametrize("layout", VOTES)
def test_sees_through_votes_over_noisy_copies(layout):
    linear, x, y = linear_problem(2, n=12 if layout == "image by image" else 48)
    model = Wrapped(linear, lambda m, x: functional.one_hot(VOTES[layout](m, x), 2).float().mean(0))
    model.randomized = True
    result = rvbench.evaluate(model, (x, y), eps=0.03)
    assert "inner_logits" in used(result) and "estimates" not in used(result)
    assert result.robust_accuracy == pytest.approx(mean_accuracy(model, worst_points(linear, x, y, 0.03), y), abs=0.02)


class Recomputed(torch.autograd.Function):
    """Its backward asks for the gradients of the weights too, which fails if they are frozen."""

    @staticmethod
    def forward(ctx, block, x, *weights):
        ctx.kept = block, x, weights
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        block, x, weights = ctx.kept
        with torch.enable_grad():
            output = block(x := x.detach().requires_grad_())
        return None, *torch.autograd.grad(output, [x, *weights], gradient)


@pytest.mark.parametrize("attack", ["cascade", "apgd_t"])
def test_a_backward_that_needs_unfrozen_weights_gets_them(attack):
    linear, x, y = linear_problem(2, n=24)
    model = Wrapped(linear.requires_grad_(False), lambda m, x: Recomputed.apply(m, x, *m.parameters()))
    result = rvbench.evaluate(model, (x, y), attack, 0.03)
    assert torch.equal(result.robust, linear.exactly_robust(x, y, 0.03)) and "estimates" not in used(result)
    assert not linear.weight.requires_grad


class Refusing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise ValueError("for inference only")


@pytest.mark.parametrize(
    "attack", ["fgsm", "pgd", "mora", "pf_a3", "orthogonal_pgd", "minimum_margin", "torchattacks:PGD"]
)
@pytest.mark.parametrize("fault", ["backward", "forward"])
def test_no_gradient_attack_crashes_where_taking_a_gradient_raises(attack, fault):
    if ":" in attack:
        pytest.importorskip("torchattacks")
    linear, x, y = linear_problem(3, n=2)
    raising = {"backward": Refusing.apply, "forward": lambda x: torch.tensor(x.numpy())}
    brief = {"pf_a3": {"restarts": 1}, "mora": {"steps": 2}, "orthogonal_pgd": {"steps": 2}}.get(attack, {})
    model = Wrapped(linear, lambda m, x: m(raising[fault](x)))
    result = rvbench.evaluate(model, (x, y), attack, 1e-4, settings=brief)
    assert result.robust.all() and "no_gradients" in [warning.code for warning in result.warnings]


def pushed_from_the_boundary(model, x):
    """A step up the gradient of its own answer, which changes no decision of a linear model with two classes."""
    with torch.enable_grad():
        logits = model(point := x.detach().clone().requires_grad_())
        (slope,) = torch.autograd.grad((logits.amax(1) - logits.amin(1)).sum(), point)
    return model(x.detach() + 0.05 * slope.sign())


def with_reshaped_margin(model, x):
    """A sawtooth of the margin, whose slope points away from the boundary."""
    logits = model(x)
    margin = (logits[:, 1] - logits[:, 0])[:, None]
    return functional.pad(margin.sign() * (1.1 + 2 * (margin.abs() * 5).floor() - margin.abs() * 5), (1, 0))


@pytest.mark.parametrize("defense", [pushed_from_the_boundary, with_reshaped_margin])
def test_exact_behind_a_defense_at_test_time(defense):
    linear, x, y = linear_problem(2, n=64)
    result = rvbench.evaluate(Wrapped(linear, defense), (x, y), eps=0.03)
    assert torch.equal(result.robust, linear.exactly_robust(x, y, 0.03))


def test_searches_on_the_network_behind_a_purifier_with_a_misleading_gradient():
    linear, x, y = linear_problem(2, n=64)

    def purified(model, x):
        chaos = torch.sin(1e4 * x.flatten(1).roll(1, 1)).view_as(x)
        return model(x + 0.002 * chaos)

    result = rvbench.evaluate(Noisy(Wrapped(linear, purified), 0.03), (x, y), eps=0.02)
    assert "inner_network" in used(result)
    assert result.robust_accuracy == pytest.approx(Noisy(linear, 0.03).exact_accuracy(x, y, 0.02), abs=0.02)
