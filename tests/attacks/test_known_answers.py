"""Every registered attack against linear models, and the simple ones against torchattacks.

test_sparse.py has L1 and L0.
"""

import pytest
import torch
import torchattacks
from masking import Noisy
from pyautoattack import AutoAttack
from torch import nn

import rvbench
from helpers import Linear, linear_problem
from rvbench.attacks import attacks
from rvbench.attacks.external.autoattack_stages import run_stage
from rvbench.core.target import Target
from rvbench.core.threat import Threat

RADII = {"linf": 0.02, "l2": 0.1}
# These take one step from a random start, or see no gradient, so they need only break this share of what can be broken.
LEAST_SHARE = {"ll_fgsm": 0.45, "imitation": 0.33, "window_search": 0.85}
BRIEF = {"rays": {"queries": 1000}, "a3": {"trials": 3, "passes": 30}}


# Square takes seconds if any image resists, whatever the model. So it runs alone in Linf, and within autoattack in L2.
@pytest.mark.parametrize(
    ("name", "norm"),
    [
        (name, norm)
        for name in attacks.names()
        for norm in RADII
        if norm in attacks[name].norms and (name, norm) not in [("square", "l2"), ("autoattack", "linf")]
    ],
)
def test_two_classes_give_the_closed_form(name, norm):
    model, x, y = linear_problem(2, n=40)
    if name == "square":  # the authors' windows never reach the last row or column, so these must not matter
        model.weight.data.view(2, 6, 6)[:, -1] = model.weight.data.view(2, 6, 6)[:, :, -1] = 0
        y = model(x).argmax(1)
    exact = model.exactly_robust(x, y, RADII[norm], norm)
    assert 0 < exact.sum() < len(x)
    if name == "square":
        x, y, exact = x[~exact], y[~exact], exact[~exact]
    result = rvbench.evaluate(model, (x, y), name, RADII[norm], norm=norm, profile="quick", settings=BRIEF.get(name))
    assert Threat(norm, RADII[norm]).contains(result.x_adv, x).all()
    assert torch.equal(model(result.x_adv).argmax(1) == y, result.robust)
    if name in LEAST_SHARE:
        assert result.robust[exact].all()
        assert (~result.robust).sum() >= LEAST_SHARE[name] * (~exact).sum()
    else:
        assert torch.equal(result.robust, exact)


@pytest.mark.parametrize(("classes", "name"), [(3, "autoattack"), (5, "apgd_t")])
def test_autoattack_is_exact_and_names_what_it_substituted(classes, name):
    model, x, y = linear_problem(classes, n=24)
    result = rvbench.evaluate(model, (x, y), name, 0.02)
    assert torch.equal(result.robust, model.exactly_robust(x, y, 0.02))
    said = " ".join(note.message for note in result.notes)
    assert ("logit margin" in said, f"{classes - 1} target" in said) == (classes < 4, True)


def test_square_at_a_size_that_the_library_cannot_tile():
    model, x, y = linear_problem(2, n=4, shape=(1, 14, 12))
    result = rvbench.evaluate(model, (x, y), "square", 3.0, norm="l2")
    assert result.robust_accuracy == 0 and "window_search" in result.notes[0].message


def test_autoattack_spends_the_standard_budget_on_a_survivor():
    model, x, y = linear_problem(10, n=1)
    result = rvbench.evaluate(model, (x, y), "autoattack", 1e-5)
    assert (result.robust_accuracy, result.backward_passes, result.notes) == (1, 101 + 909 + 900, [])
    assert result.forward_passes == pytest.approx(103 + 920 + 1829 + 5004, abs=5)


@pytest.mark.parametrize("norm", RADII)
def test_fab_gives_the_librarys_points(norm):
    model, x, y = linear_problem(2, n=12)
    ours = run_stage("fab-t", Target(model, 2), x, y, Threat(norm, 0.5))
    fab = AutoAttack(model, norm=norm.capitalize(), eps=0.5, seed=0).fab
    fab.targeted, fab.n_target_classes = True, 1
    assert not torch.equal(ours, x)
    torch.testing.assert_close(ours, fab.perturb(x, y))


@pytest.mark.parametrize("name", ["fgsm", "pgd", "autoattack", "cascade"])
def test_a_noisy_model_gets_its_expected_accuracy_not_its_unluckiest_draw(name):
    linear, x, y = linear_problem(2, n=100)
    model = Noisy(linear, deviation=0.1)
    result = rvbench.evaluate(model, (x, y), name, 0.02)
    assert result.robust_accuracy == pytest.approx(model.exact_accuracy(x, y, 0.02), abs=0.02)
    assert result.clean_accuracy == pytest.approx(model.exact_accuracy(x, y, 0), abs=0.02)
    assert [warning.code for warning in result.warnings] == ["randomized"]


@pytest.fixture
def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 5)).eval()


@pytest.mark.parametrize(
    ("name", "settings", "threat", "theirs"),
    [
        ("fgsm", {}, Threat("linf", 0.03), lambda m: torchattacks.FGSM(m, 0.03)),
        ("pgd", {"random_start": False}, Threat("linf", 0.04), lambda m: torchattacks.PGD(m, 0.04, 0.01, 20, False)),
        ("pgd", {}, Threat("linf", 0.04), lambda m: torchattacks.PGD(m, 0.04, 0.01, 20, True)),
        ("pgd", {"random_start": False}, Threat("l2", 0.4), lambda m: torchattacks.PGDL2(m, 0.4, 0.1, 20, False)),
    ],
)
def test_same_points_as_torchattacks(network, name, settings, threat, theirs):
    x, y = torch.rand(8, 3, 8, 8), torch.randint(5, (8,))
    torch.manual_seed(1)
    ours = attacks[name](**settings)(Target(network), x, y, threat)
    torch.manual_seed(1)
    torch.testing.assert_close(ours, theirs(network)(x, y), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("printed_sign", "sign"), [(False, -1), (True, 1)])
def test_least_likely_step_is_eq_3(printed_sign, sign):
    model, x, threat = Linear(4), 0.25 + 0.5 * torch.rand(6, 1, 6, 6), Threat("linf", 0.05)
    torch.manual_seed(1)
    found = attacks["ll_fgsm"](printed_sign=printed_sign)(Target(model), x, torch.zeros(6).long(), threat)
    torch.manual_seed(1)
    for image, noise, point in zip(x, torch.empty_like(x).uniform_(-0.05, 0.05), found, strict=True):
        least_likely = model(image[None]).argmin()
        gradient = model((image + noise)[None]).softmax(1)[0] @ model.weight - model.weight[least_likely]
        delta = (noise + sign * 0.05 * gradient.sign().view_as(noise)).clamp(-0.05, 0.05)
        torch.testing.assert_close(point, image + delta)


def test_pma_is_exact_on_two_classes_and_spends_two_runs_on_a_survivor():
    model, x, y = linear_problem(2, n=32)
    result = rvbench.evaluate(model, (x, y), "pma", 0.02)
    assert torch.equal(result.robust, model.exactly_robust(x, y, 0.02))
    assert (
        rvbench.evaluate(model, (x[result.robust], y[result.robust]), "pma", 0.02).backward_passes
        == 200 * result.robust.sum()
    )
