import pickle
import subprocess
import sys

import pytest
import torch
import torchattacks
from torch import nn

from helpers import linear_problem
from rvbench import UserError, evaluate
from rvbench.attacks import attacks
from rvbench.attacks.external.from_torchattacks import attack_class
from rvbench.core.target import Target
from rvbench.core.threat import Threat


@pytest.mark.parametrize(
    ("name", "classes", "norm", "eps"),
    [("PGD", 2, "linf", 0.02), ("PGDL2", 2, "l2", 0.1), ("APGDT", 2, "linf", 0.02), ("APGDT", 3, "l2", 0.1)],
)
def test_breaks_exactly_the_breakable_points(name, classes, norm, eps):
    model, x, y = linear_problem(classes)
    result = evaluate(model, (x, y), f"torchattacks:{name}", eps, norm=norm, settings={"steps": 30})
    assert torch.equal(result.robust, model.exactly_robust(x, y, eps, norm))
    assert not result.notes


def test_gives_the_points_of_the_library_called_directly():
    model, x, y = linear_problem()
    target = Target(model)
    points = attacks["torchattacks:BIM"].create(steps="3")(target, x, y, Threat("linf", 0.1))
    assert torch.equal(points, torchattacks.BIM(model, eps=0.1, alpha=0.025, steps=3)(x, y))
    assert (target.ledger.forward, target.ledger.backward) == (3 * 64, 3 * 64)


def test_every_attack_has_settings_that_survive_pickling():
    for name in set(torchattacks.__all__) - set(torchattacks.__wrapper__):
        attack = attacks[f"torchattacks:{name}"].create(draws=3)
        assert pickle.loads(pickle.dumps(attack)) == attack
        assert not {"eps", "max_epsilon", "norm", "seed"} & set(attack.settings())
    assert attacks["torchattacks:CW"].create(c="0.5").c == 0.5


def test_points_outside_the_threat_are_projected_with_a_note():
    model, x, y = linear_problem(2, n=16)
    result = evaluate(model, (x, y), "torchattacks:DeepFool", 0.1, norm="l2")
    assert torch.equal(result.robust, model.exactly_robust(x, y, 0.1, "l2"))
    assert [note.code for note in result.notes] == ["projected"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_attack_in_neither_norm_runs_with_a_warning():
    model, x, y = linear_problem(3, n=2)
    result = evaluate(model, (x, y), "torchattacks:SparseFool", 0.02, settings={"steps": 1})
    assert "other_norm" in [warning.code for warning in result.warnings]


def test_averages_over_draws_and_leaves_the_mode_alone():
    model, x, y = linear_problem(n=8)
    target = Target(nn.Sequential(nn.Dropout(0.1), model), randomized=True)
    attacks["torchattacks:PGD"](steps=2, draws=3)(target, x, y, Threat("linf", 0.1))
    assert target.ledger.backward == 8 * 2 * 3
    assert target.model.training


def test_a_model_without_gradients_is_no_crash():
    model, x, y = linear_problem()
    result = evaluate(lambda v: model(v).detach(), (x, y), "torchattacks:FGSM", 0.1)
    assert torch.equal(result.x_adv, x)


def test_an_attack_that_seeds_itself_follows_our_seed():
    model, x, y = linear_problem(n=8)
    first, again, other = (
        evaluate(model, (x, y), "torchattacks:Square", 0.2, seed=seed, settings={"n_queries": 5}).x_adv
        for seed in (0, 0, 1)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("pgd", {}, "Did you mean PGD"),
        ("MultiAttack", {}, "has no attack"),
        ("PGD", {"norm": "l2"}, 'Use norm="linf"'),
        ("CW", {}, 'Use norm="l2"'),
        ("PGD", {"settings": {"steps": 0}}, "steps must be above 0"),
        ("TIFGSM", {}, "three colour channels"),
    ],
)
def test_mistakes_are_explained(name, options, message):
    model, x, y = linear_problem(n=4)
    with pytest.raises(UserError, match=message):
        evaluate(model, (x, y), f"torchattacks:{name}", 0.1, **options)


def test_the_missing_extra_is_named(monkeypatch):
    attack_class.cache_clear()
    monkeypatch.setitem(sys.modules, "torchattacks", None)
    with pytest.raises(UserError, match=r"rvbench\[torchattacks\]"):
        attacks["torchattacks:PGD"]


def test_registering_imports_neither_torchattacks_nor_optuna():
    code = "import sys, rvbench.attacks; sys.exit('torchattacks' in sys.modules or 'optuna' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
