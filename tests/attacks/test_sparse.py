"""The attacks in L1 and L0 against linear models, whose worst case within [0, 1] has a closed form."""

import pytest
import torch
from masking import MASKS, Noisy, Wrapped
from torch import nn

import rvbench
from helpers import Linear, cli, codes, refusal
from rvbench.attacks import attacks
from rvbench.core.model import Guarded
from rvbench.core.target import Target
from rvbench.core.threat import Threat

COLOUR = 3, 6, 6
RADII = {"l1": 0.8, "l0": 1}


def problem(classes, n=40, shape=COLOUR, seed=0):
    """The images have 8 bits, and many of their values are 0 or 1."""
    model = Linear(classes, shape, seed)
    x = (torch.rand(n, *shape, generator=torch.Generator().manual_seed(seed + 1)) * 1.4 - 0.2).clamp(0, 1)
    x = (255 * x).round() / 255
    return model, x, model(x).argmax(1)


@torch.no_grad()
def highest_leads(model, x, y, norm, eps):
    """How far each class can get ahead of the label, with the shape (images, classes)."""
    slopes = (model.weight[None] - model.weight[y][:, None]).double()
    values = x.flatten(1)[:, None].double()
    room = torch.where(slopes > 0, 1 - values, values)
    if norm == "l0":
        reach = (slopes.abs() * room).unflatten(2, (x.shape[1], -1)).sum(2).topk(eps).values.sum(2)
    else:  # the least of the dual function, which is piecewise linear and bends at the slopes
        prices = slopes.abs()[..., None]
        reach = (eps * prices[..., 0] + ((prices.mT - prices).relu() * room[..., None, :]).sum(3)).amin(2)
    return (slopes * (values - 0.5)).sum(2) + reach


def exactly_robust(model, x, y, norm, eps):
    robust = (highest_leads(model, x, y, norm, eps) <= 0).all(1)
    assert 0 < robust.sum() < len(x)
    return robust


@pytest.mark.parametrize(
    ("name", "norm", "eps"),
    [
        ("pgd", "l1", 0.3),
        ("pgd", "l1", 3),
        ("pgd", "l0", 1),
        ("pgd", "l0", 2),
        ("apgd_ce", "l1", 2),
        ("apgd_t", "l1", 2),
        ("fab", "l1", 2),
    ],
)
def test_two_classes_give_the_closed_form(name, norm, eps):
    model, x, y = problem(2)
    result = rvbench.evaluate(model, (x, y), name, eps, norm=norm)
    assert torch.equal(result.robust, exactly_robust(model, x, y, norm, eps))


@pytest.mark.parametrize(("shape", "eps"), [(COLOUR, 2), ((1, 6, 6), 1)])
def test_sigma_zero_gives_the_closed_form(shape, eps):
    model, x, y = problem(2, shape=shape)
    result = rvbench.evaluate(model, (x, y), "sigma_zero", eps, norm="l0")
    assert torch.equal(result.robust, exactly_robust(model, x, y, "l0", eps))


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize(("classes", "shape"), [(2, (1, 5, 7)), (12, COLOUR)])
def test_cascade_is_exact_and_has_nothing_to_say(norm, classes, shape):
    model, x, y = problem(classes, 80, shape, seed=classes)
    result = rvbench.evaluate(model, (x, y), "cascade", RADII[norm], norm=norm)
    assert torch.equal(result.robust, exactly_robust(model, x, y, norm, RADII[norm]))
    assert not result.warnings and codes(result.notes) == {"settling"}


# In L1 a run of APGD is three runs, on ever smaller balls, each of which takes one more gradient at its start.
@pytest.mark.parametrize(("name", "gradients"), [("apgd_ce", 5 * 103), ("apgd_t", 5 * 103), ("fab", 6 * 100)])
def test_each_stage_spends_the_authors_l1_budget_on_a_survivor(name, gradients):
    model, x, y = problem(7, n=1)
    result = rvbench.evaluate(model, (x, y), name, 1e-3, norm="l1")
    assert (result.robust_accuracy, result.backward_passes) == (1, gradients)


@pytest.mark.parametrize("shape", [COLOUR, (1, 14, 12)])  # the authors' Square cannot tile the second
def test_square_breaks_what_is_well_within_reach(shape):
    model, x, y = problem(2, n=12, shape=shape)
    near = ~exactly_robust(model, x, y, "l1", 2)
    assert rvbench.evaluate(model, (x[near], y[near]), "square", 6, norm="l1").robust_accuracy == 0


@pytest.mark.parametrize(
    ("norm", "mask"), [("l1", "rounding"), ("l0", "one-hot"), ("l0", "NaN gradients"), ("l0", "no_grad")]
)
def test_cascade_sees_through_masked_gradients(norm, mask):
    model, x, y = problem(5, n=24)
    eps = {"l1": 204 / 255, "l0": 1}[norm]
    result = rvbench.evaluate(Wrapped(model, MASKS[mask]), (x, y), eps=eps, norm=norm)
    assert torch.equal(result.robust, exactly_robust(model, x, y, norm, eps))


@pytest.mark.parametrize(("norm", "mask"), [("l1", "outside torch"), ("l0", "reversed gradient")])
def test_cascade_estimates_gradients_and_warns_where_they_fail(norm, mask):
    model, x, y = problem(2, n=24)
    result = rvbench.evaluate(Wrapped(model, MASKS[mask]), (x, y), eps=1, norm=norm)
    assert torch.equal(result.robust, exactly_robust(model, x, y, norm, 1))
    assert "weak_search" in codes(result.warnings)


def test_cascade_on_an_ensemble_of_copies_is_exact():
    (model, x, y), norm = problem(5), "l0"
    result = rvbench.evaluate(rvbench.Ensemble([model, Linear(5, COLOUR)]), (x, y), eps=RADII[norm], norm=norm)
    assert torch.equal(result.robust, exactly_robust(model, x, y, norm, RADII[norm]))


@pytest.mark.parametrize(("name", "norm"), [(name, norm) for name in ("pgd", "cascade") for norm in RADII])
def test_a_noisy_model_gets_its_expected_accuracy(name, norm):
    model, x, y = problem(2, n=100)
    deviation = 0.2 * (model.weight[0] - model.weight[1]).norm().item()
    exact = torch.special.ndtr(-highest_leads(model, x, y, norm, 2)[range(100), 1 - y] / deviation).mean().item()
    result = rvbench.evaluate(Noisy(model, 0.2), (x, y), name, 2, norm=norm)
    assert result.robust_accuracy == pytest.approx(exact, abs=0.02)


def test_noise_without_any_gradient_gets_a_warning():
    model, x, y = problem(2, n=6)
    result = rvbench.evaluate(Noisy(Wrapped(model, MASKS["outside torch"]), 0.1), (x, y), eps=1, norm="l0")
    assert "weak_search" in codes(result.warnings)


@pytest.mark.parametrize("norm", RADII)
def test_cascade_crosses_a_threshold_that_hides_every_gradient_near_the_image(norm):
    """The network sees a black pixel only once it is above 0.4, and is wrong if two of the right five are at 0.5."""
    weights = torch.zeros(100).index_fill_(0, torch.randperm(100)[:5], 1.0)

    def forward(_, x):
        seen = (10 * (x.flatten(1) - 0.4)).tanh().relu() @ weights + 1e-3 * x.flatten(1) @ (1 - weights)
        return torch.stack([torch.full_like(seen, 1.5), seen], 1)

    x, y = torch.zeros(16, 1, 10, 10), torch.zeros(16, dtype=torch.long)
    result = rvbench.evaluate(Wrapped(None, forward), (x, y), eps={"l1": 1.3, "l0": 2}[norm], norm=norm)
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)


def test_a_sparse_attack_of_torchattacks_runs_in_its_own_norm():
    model, x, y = problem(2, n=6)
    result = rvbench.evaluate(model, (x, y), "torchattacks:OnePixel", 1, norm="l0")
    assert result.robust[exactly_robust(model, x, y, "l0", 1)].all() and result.robust_accuracy < 1
    assert not result.warnings


class Watched(Guarded):
    """Rejects any image whose upper half is not plain grey."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)

    def guarded(self, x):
        return self(x), ((x[:, :, :3] - 0.5).abs().sum((1, 2, 3)) - 0.1) / 0.1


@pytest.mark.parametrize("norm", RADII)
def test_cascade_finds_points_that_a_detector_accepts(norm):
    model, x, _ = problem(2, n=12)
    x[:, :, :3] = 0.5
    model.weight.data.view(2, *COLOUR)[:, :, :3] *= 3  # so that an unaware attack changes the upper half
    y, lower_half = model(x).argmax(1), Linear(2, COLOUR)
    lower_half.weight.data.view(2, *COLOUR)[:, :, :3] = 0
    breakable = ~exactly_robust(lower_half, x, y, norm, 1)
    x, y = x[breakable], y[breakable]
    unaware, aware = (rvbench.evaluate(Watched(model), (x, y), name, 1, norm=norm) for name in ("pgd", "cascade"))
    assert unaware.robust_accuracy > 0.9
    assert aware.robust_accuracy == 0


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("eps", [0, 1000])
def test_a_radius_of_nothing_or_of_more_than_the_image(norm, eps):
    model, x, y = problem(3, n=4)
    for name in ("pgd", "cascade"):
        points = attacks[name]()(Target(model, 3), x, y, Threat(norm, eps))
        assert Threat(norm, eps).contains(points, x).all()
        assert (model(points).argmax(1) == y).tolist() == [eps == 0] * 4


def test_the_shell_prints_an_l0_radius_as_a_whole_number():
    result = cli("run", "--defense", "standard", "--attack", "pgd", "--norm", "l0", "--n", 8)
    assert result.exit_code == 0 and "l0 10" in result.stdout and "10.0" not in result.stdout


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("run --attack autoattack --norm l0", "autoattack works in linf, l2 and l1, but the threat is l0"),
        ("run --attack sigma_zero", "Use --norm l0"),
        ("audit --norm l1", "linf and l2"),
        ("audit --norm l0", "linf and l2"),
    ],
)
def test_a_missing_norm_is_refused_before_any_training(command, says, monkeypatch):
    monkeypatch.setattr(nn.Module, "__call__", None)
    assert says in refusal(*command.split(), "--defense", "acn")
