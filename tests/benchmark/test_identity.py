"""The store answers only for the same model, attack and training, and still does so on another processor."""

import importlib
import shlex
import shutil
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import rvbench
from helpers import cli, cli_json, linear_problem
from rvbench.attacks import attacks
from rvbench.core.code_digest import code_digests
from rvbench.defenses import defenses
from rvbench.defenses.detectors import detectors

MODEL, X, Y = linear_problem(3, n=48)
X = (X * 255).round() / 255


class Model(nn.Module):
    def __init__(self, forward=MODEL, **more):
        super().__init__()
        self.model = MODEL
        vars(self).update(forward=forward, **more)


class Watched(rvbench.Guarded):
    def __init__(self, threshold):
        super().__init__()
        self.model, self.threshold = MODEL, threshold

    def guarded(self, x):
        return self.model(x), x.mean((1, 2, 3)) - self.threshold


@pytest.fixture
def said(recwarn, capsys):
    warnings.simplefilter("always")  # or the same words would count once, unless an earlier test left progress on
    return lambda text: (capsys.readouterr().err + str([str(each.message) for each in recwarn])).count(text)


def files(kind):
    return len(list(Path("results", kind).glob("*.json")))


def measure(model, attack="fgsm"):
    return rvbench.evaluate(model, (X, Y), attack, 0.02, results="results")


def flipped(chance, x):
    return MODEL(x) * (-1 if torch.rand(()) < chance else 1)


def unless_sure(x):
    return MODEL(x) * torch.where(MODEL(x).topk(2)[0].diff() > -0.2, 0.5, 1)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Model(), Model(lambda x: MODEL(x + ((x * 255).round() / 255 - x).detach()))),
        (Model(), Model(lambda x: MODEL(x.detach() + 0.9 * (x - x.detach())))),
        (Model(), Model(lambda x: MODEL(x.clamp(0.1, 0.9)))),
        (Model(), Model(lambda x: 1.001 * MODEL(x))),
        (Model(), Model(unless_sure)),
        (Model(), Model(lambda x: MODEL(x) * torch.where((x == X[7]).flatten(1).all(1), -1, 1)[:, None])),
        (Model(), Model(surrogate=lambda x: -MODEL(x))),
        (Model(lambda x: MODEL(x).detach()), Model(lambda x: MODEL(x.half().float()).detach())),
        (Model(partial(flipped, 0.02)), Model(partial(flipped, 0.04))),
        (Watched(0.6), Watched(0.61)),
    ],
)
def test_models_with_the_same_weights_are_told_apart_by_what_they_do(first, second, said):
    for model in (first, second, first, second):
        measure(model)
    assert files("runs") == files("models") == len(rvbench.leaderboard("results")) == 2
    assert said("measured as a model of its own") == 1


def test_a_job_resumes_where_a_processor_rounds_differently(monkeypatch):
    net = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))
    data = X, net(X).argmax(1)
    first = rvbench.evaluate(net, data, "pgd", 0.02, results="results")
    shutil.rmtree("results/runs")

    def rounded(kernel, *arguments):
        output = kernel(*arguments)
        return output * (1 + 1e-6 * (1e4 * output.detach()).sin())

    for name in ("conv2d", "linear"):
        monkeypatch.setattr(nn.functional, name, partial(rounded, getattr(nn.functional, name)))
    again = rvbench.evaluate(net, data, "pgd", 0.02, results="results")
    assert again.seconds == first.seconds and files("shards") == files("models") == 1


def test_another_torch_measures_again_and_says_so(monkeypatch):
    run = "run", "--defense", "standard", "--attack", "fgsm", "--n", 8
    cli_json(*run)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(torch.__version__.partition("+")[0] + "+other"))
    assert cli_json(*run)[0]["cached"]
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.99.0"))
    assert "and this is 2.99.0: computing it again" in cli(*run).stderr
    assert cli_json(*run)[0]["cached"] and len(cli_json("leaderboard")) == 1


PLUG_IN = """
import argparse, functools, logging, os, torch, rvbench
import helper_file
from rvbench.attacks.pgd import PGD

SCALE, CONFIG, ARGUMENTS = 11, {"steps": [12]}, argparse.Namespace(rate=13)
LOG, DEVICE, INNER, MASK = logging.getLogger("mine"), "cuda:0", PGD(steps=14), torch.full((2,), 15.0)

def unused():
    return 99

@functools.lru_cache
def cached():
    return 16

@torch.no_grad()
def decorated(x, by=17, *, plus=18):
    return x * 19

def make(factor):
    return lambda x: factor * x

closure, bound = make(20), functools.partial(decorated, by=21)

class Tool:
    def __init__(self):
        self.size = 22
    def use(self):
        return 23

TOOL = Tool()

class Base(rvbench.Attack):
    limit = 24
    @property
    def width(self):
        return 25
    @staticmethod
    def fixed():
        return 26

class Mine(Base):
    '''A summary.'''
    def __call__(self, target, x, y, threat):
        '''A docstring.'''
        # A comment.
        from late_file import late
        LOG.info(os.environ.get("MY_SWITCH"), os.environ.get("RANK"), DEVICE)
        inner = [SCALE * step + 27 for step in CONFIG["steps"]]
        return ARGUMENTS, INNER, MASK, cached(), closure(x), bound(x), TOOL.use(), helper_file.helped(), late()
"""


@pytest.fixture
def digest_after(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def digest(old="", new=""):
        """The plug-in has no file, as in a notebook."""
        Path("helper_file.py").write_text("def helped(): return 28\ndef other(): return 98".replace(old, new))
        Path("late_file.py").write_text("def late(): return 29".replace(old, new))
        importlib.invalidate_caches()
        exec(PLUG_IN.replace(old, new), cell := {"__name__": "__main__"})
        found = code_digests(cell["Mine"]())
        del sys.modules["helper_file"], sys.modules["late_file"]
        return found

    return digest


def test_every_edit_that_a_plug_in_can_reach_changes_its_digest(digest_after, monkeypatch):
    before = digest_after()
    assert [number for number in range(11, 30) if digest_after(str(number), "7") == before] == []
    monkeypatch.setenv("MY_SWITCH", "on")
    assert digest_after() != before


def test_comments_unused_code_and_placement_do_not(digest_after, monkeypatch):
    before = digest_after()
    monkeypatch.setenv("RANK", "3")
    edits = ("99", "7"), ("98", "7"), ("# A comment.", "\n\n"), ("A docstring", "B"), ("A summary", "B"), (":0", ":1")
    assert [edit for edit in edits if digest_after(*edit) != before] == []


def test_built_in_methods_keep_their_keys():
    methods = [
        registry[name].create("quick") for registry in (attacks, defenses, detectors) for name in registry.names()
    ]
    assert not any(map(code_digests, methods))


def test_an_edited_attack_is_run_again():
    def attack(share):
        class Scaled(rvbench.Attack):
            def __call__(self, target, x, y, threat):
                return x + share * (attacks["fgsm"]()(target, x, y, threat) - x)

        return Scaled()

    weak, strong, again = (measure(MODEL, attack(share)) for share in (0, 1, 1))
    assert weak.robust_accuracy > strong.robust_accuracy and strong.seconds == again.seconds


DEFENSE = """
import torch, rvbench

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)) * (1 if self.training else +1)

class Mine(rvbench.LossDefense):
    smoothing: float = 0.25
    profiles = {"small": {"epochs": 1, "shift": 0}}

    def build(self, task):
        return Net(36, task.classes)

    def loss(self, model, batch):
        return 2 * torch.nn.functional.cross_entropy(model(batch.x), batch.y, label_smoothing=self.smoothing)
"""


@pytest.fixture
def define(monkeypatch):
    np.savez("set.npz", x_train=0.99 * X.numpy(), y_train=Y.numpy(), x_test=X.numpy(), y_test=Y.numpy())

    def define(old="", new=""):
        exec(DEFENSE.replace(old, new), cell := {"__name__": "__main__"})
        monkeypatch.setitem(defenses._entries, "mine", cell["Mine"])

    return define


def test_an_edited_defense_is_trained_again_and_its_old_weights_still_open(define, said):
    records = []
    for edit in ((), (), ("2 *", "3 *"), ("0.25", "0.5"), ("+1", "-1")):
        define(*edit)
        records += rvbench.train("mine", dataset="set.npz")
    assert [record["cached"] for record in records] == [False, True, False, False, False]
    assert said("are of other code") == 3

    run = partial(rvbench.run, "mine", "fgsm", 0, dataset="set.npz", results="results", weights=records[0]["weights"])
    (negated,) = run()
    define()
    (plain,) = run()
    assert not plain["cached"] and plain["clean_accuracy"] == records[0]["clean_accuracy"] != negated["clean_accuracy"]


def test_the_cure_for_missing_weights_works(define):
    define()
    run = "run", "--defense", "mine", "--dataset", "set.npz", "--attack", "fgsm", "--no-train", "--seed", 1
    run += "--batch-size", 8, "--set", "smoothing=0.1"
    cure = shlex.split(cli(*run).stderr.split("`")[1])
    cli_json(*cure[1:], "--dataset", "set.npz")
    assert cli_json(*run)[0]["defense_changes"] == {"smoothing": 0.1}
