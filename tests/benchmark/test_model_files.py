"""Checkpoints, programs and sources: the exact figure, or a refusal whose cure leads to it."""

import argparse
import collections
import enum
import re
import sys
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision.transforms import Normalize

import rvbench
from helpers import Linear, cli_json, linear_problem, refusal

MODEL, X, Y = linear_problem(2)
WEIGHT = MODEL.weight.detach()
STATE = {"1.weight": WEIGHT, "1.bias": -0.5 * WEIGHT.sum(1)}
NORMAL = {"1.weight": 0.25 * WEIGHT, "1.bias": torch.zeros(2)}  # the same model, behind mean 0.5 and std 0.25
EXACT = 1, MODEL.exactly_robust(X, Y, 0.02).double().mean().item()
RUN = ("run", "--dataset", "set.npz", "--attack", "fgsm", "--eps", "0.02")
OWN = ("--model", "net.py:build", "--weights")
NET = """
import torch
def build(): return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(36, 2))
def other(): return build()
ready = build()
class Moody(torch.nn.Sequential):
    def __init__(self): super().__init__(*build())
    def get_extra_state(self): return {}
"""


@pytest.fixture(autouse=True)
def project():
    Path("net.py").write_text(NET)
    np.savez("set.npz", x=X.numpy(), y=Y.numpy())
    torch.save(STATE, "net.pt")


def figures(*arguments):
    [record] = cli_json(*RUN, *arguments)
    return record["clean_accuracy"], record["robust_accuracy"]


def under(prefix, state):
    return {f"{prefix}.{name}": value for name, value in state.items()}


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


class Settings(dict):
    pass


class Mode(enum.Enum):
    FAST = 1


@pytest.mark.parametrize(
    "settings",
    [
        nn.CrossEntropyLoss(torch.ones(2)),
        Settings(lr=0.1, rates=np.ones(5), mode=Mode.FAST, acc_mean=0.9, acc_std=0.1, mu=0.9, sigma=0.25),
        {Mode.FAST: collections.defaultdict(list, a=[1]), "last": collections.deque([1, 2]), "out": Path("runs")},
        partial(torch.optim.SGD, lr=0.1),
        argparse.Namespace(mean=None, std=None, net=Linear(2), random=np.random.RandomState(0)),
        {"mean": 0, "std": 1},
        Trap(),
    ],
)
def test_objects_among_a_trainers_settings_are_passed_over(settings):
    torch.save({"state_dict": under("model", STATE), "hyper_parameters": settings}, "last.ckpt")
    assert figures(*OWN, "last.ckpt") == EXACT and not Path("sprung").exists()


def test_weights_within_an_object_are_not_passed_over():
    torch.save({"state_dict": STATE, "ema": Linear(2)}, "last.ckpt")
    assert "Choose with --weights last.ckpt:state_dict. ema is a Python object" in refusal(*RUN, *OWN, "last.ckpt")
    assert figures(*OWN, "last.ckpt:state_dict") == EXACT
    torch.save({**STATE, "_extra_state": {"mode": Mode.FAST}}, "last.ckpt")
    assert "_extra_state in a Python object" in refusal(*RUN, "--model", "net.py:Moody", "--weights", "last.ckpt")


def save_program(file):
    torch.export.save(torch.export.export(MODEL, (X[:4],), dynamic_shapes=[{0: torch.export.Dim("batch")}]), file)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("file", "save", "flags"),
    [
        ("net.pt2", save_program, ["--model"]),
        ("NET.PT2", save_program, OWN),
        ("script.pt", lambda file: torch.jit.trace(MODEL, X).save(file), OWN),
        ("whole.pt", lambda file: torch.save(MODEL, file), OWN),
    ],
)
def test_a_file_with_a_program_is_opened_only_by_the_users_own_function(file, save, flags):
    save(Path(file))
    call = re.search(r"could run any code.*`(.*)`", refusal(*RUN, *flags, file))[1]
    Path("trusted.py").write_text(f"import torch\ndef build(): return {call}")
    assert figures("--model", "trusted.py:build") == EXACT


def test_text_in_an_exported_program_is_not_run():
    save_program("plain.pt2")
    with zipfile.ZipFile("plain.pt2") as plain, zipfile.ZipFile("edited.pt2", "w") as edited:
        for name in plain.namelist():
            edited.writestr(
                name, plain.read(name).replace(b'"expr_str": "', b"\"expr_str\": \"open('sprung', 'w') and ")
            )
    Path("edited.pt").write_bytes(Path("edited.pt2").read_bytes())
    for flags in (("--model", "edited.pt2"), (*OWN, "edited.pt"), (*OWN, "net.pt", "--source", "edited.pt2")):
        assert "edited.pt" in refusal(*RUN, *flags, "--dry-run") and not Path("sprung").exists()


@pytest.mark.parametrize("flags", [["--model"], OWN])
def test_an_onnx_file_gets_a_hint(flags):
    assert "onnx2torch.convert('net.onnx')" in refusal(*RUN, *flags, "net.onnx")


def channel(value):
    return torch.full((1, 1, 1), value)


@pytest.mark.parametrize(
    ("content", "key"),
    [
        (
            {"model": under("model", NORMAL) | {"norm.new_mean": channel(0.5), "norm.new_std": channel(0.25)}},
            ":model.model",
        ),
        ({"model": NORMAL, "normalizer": {"mu": torch.tensor([0.5]), "sigma": torch.tensor([0.25])}}, ""),
        ({**NORMAL, "mean": [0.5], "std": [0.25]}, ""),
        ({"model": NORMAL, "pixel_mean": np.array([127.5]), "pixel_std": np.array([63.75])}, ""),
        ({"model": NORMAL, "args": argparse.Namespace(mean=(0.5,), std=(0.25,))}, ""),
        ({"model": NORMAL, "settings": Settings(transforms=[Normalize(0.5, 0.25)])}, ""),
    ],
)
def test_a_normaliser_beside_the_network_is_refused_until_it_is_applied(content, key):
    torch.save(content, "best.pt")
    model = *OWN, f"best.pt{key}"
    for flags in ((), ("--mean", 0.4, "--std", 0.25)):
        assert "To apply it, give --mean 0.5 --std 0.25." in refusal(*RUN, *model, *flags)
    assert figures(*model, "--mean", 0.5, "--std", 0.25) == EXACT


def test_a_normaliser_in_the_notes_is_found_and_can_be_overruled():
    save_file(STATE, "net.safetensors", {"mean": "[0.5]", "std": "[0.25]"})
    assert "give --mean 0 --std 1" in refusal(*RUN, *OWN, "net.safetensors")
    assert figures(*OWN, "net.safetensors", "--mean", 0, "--std", 1) == EXACT


@pytest.mark.parametrize(
    ("content", "key", "sign"),
    [
        (under("1", NORMAL), "", "other layers came first"),
        (under("net", NORMAL) | {"first.shift": channel(0.5), "first.gain": channel(4.0)}, ":net", "holds first.shift"),
        ({"model": NORMAL, "preprocess": {"offset": torch.full((36,), 0.5)}}, "", "holds preprocess.offset"),
    ],
)
def test_other_signs_of_a_normaliser_are_refused_too(content, key, sign):
    torch.save(content, "best.pt")
    assert sign in refusal(*RUN, *OWN, f"best.pt{key}")
    assert figures(*OWN, f"best.pt{key}", "--mean", 0.5, "--std", 0.25) == EXACT


def test_the_advice_to_choose_a_part_names_what_it_leaves_out():
    torch.save({"model": under("net", STATE) | {"denoiser.weight": torch.ones(9)}, "acc": 50}, "best.pt")
    assert "best.pt:net. That leaves out denoiser.weight" in refusal(*RUN, *OWN, "best.pt")
    assert cli_json(*RUN, *OWN, "best.pt:net")[0]["warnings"][0]["code"] == "accuracy_mismatch"


def transferred(weight):
    points = X + 0.02 * (weight[1 - Y] - weight[Y]).sign().view_as(X)
    return 1, (MODEL(points).argmax(1) == Y).double().mean().item()


def test_a_source_needs_weights_and_shares_the_normalisation_of_its_like():
    weight = WEIGHT + 0.7 * Linear(2, seed=5).weight.detach()
    torch.save({"1.weight": weight, "1.bias": -0.5 * weight.sum(1)}, "source.pt")
    for source in ("net.py:build", "net.py:other", "net.py:ready"):
        flags = *OWN, "net.pt", "--source", source
        assert "--source-weights" in refusal(*RUN, *flags)
        assert figures(*flags, "--source-weights", "source.pt") == transferred(weight) != EXACT

    torch.save(NORMAL, "normal.pt"), torch.save(NORMAL | {"1.weight": weight}, "source.pt")
    flags = *OWN, "normal.pt", "--mean", 0.5, "--std", 0.25, "--source-weights", "source.pt"
    assert figures(*flags, "--source", "net.py:build") == transferred(weight)
    assert "unclear whether --mean and --std also apply" in refusal(*RUN, *flags, "--source", "net.py:other")
    assert "is for --source" in refusal(*RUN, *flags)


def test_a_defense_as_the_source_takes_weights_too():
    run = "run", "--defense", "pgd_at", "--source", "standard", "--attack", "fgsm", "--n", 4, "--source-weights"
    [trained] = cli_json("train", "--defense", "pgd_at")
    assert "holds the defense pgd_at, not standard" in refusal(*run, trained["weights"])


ZOO = """
import enum, torch, helpers
Data, Threat = enum.Enum("Data", {"a": "cifar10"}), enum.Enum("Threat", {"a": "Linf"})
model_dicts = {Data.a: {Threat.a: {"Ours": {}}}}
def load_model(name, **_):
    model = helpers.Linear(2, seed=9)
    model.load_state_dict(torch.load("zoo.pt", weights_only=False)["state_dict"])
    return model
"""


@pytest.fixture
def zoo(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path / "site")
    Path("site/robustbench").mkdir(parents=True)
    for name in ("__init__", "model_zoo", "utils", "data"):
        Path(f"site/robustbench/{name}.py").write_text(ZOO)
    yield
    for name in [name for name in sys.modules if name.startswith("robustbench")]:
        del sys.modules[name]


def test_a_checkpoint_of_the_zoo_runs_no_code(zoo):
    torch.save({"state_dict": MODEL.state_dict(), "notes": Trap()}, "zoo.pt")
    assert figures("--model", "robustbench:Ours") == EXACT and not Path("sprung").exists()


@pytest.mark.parametrize(
    ("missing", "cure"),
    [("robustbench", "Install it from"), ("pkg_resources", "setuptools<81"), ("geotorch", "install or mend what")],
)
def test_the_advice_for_the_zoo_fits_what_is_missing(missing, cure, zoo, monkeypatch):
    Path("site/robustbench/__init__.py").write_text(f"import {missing}")
    monkeypatch.setitem(sys.modules, missing, None)
    assert cure in refusal(*RUN, "--model", "robustbench:Ours")


def test_a_live_model_whose_lambda_would_keep_the_old_weights_is_refused():
    class Net(nn.Sequential):
        def __init__(self, bound):
            super().__init__(nn.Flatten(), nn.Linear(WEIGHT.shape[1], 2))
            self.last = self.layer if bound else lambda features: self[1](features)

        def layer(self, features):
            return self[1](features)

        def forward(self, x):
            return self.last(self[0](x))

    torch.save(STATE, "state.pt")
    np.savez("live.npz", x=X.numpy(), y=Y.numpy())
    run = partial(rvbench.run, dataset="live.npz", weights="state.pt", eps=0.02)
    with pytest.raises(rvbench.UserError, match="Make it a method"):
        run(model=Net(bound=False))
    (record,) = run(model=Net(bound=True))
    assert (record["clean_accuracy"], record["robust_accuracy"]) == EXACT
