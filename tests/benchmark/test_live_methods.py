"""Methods and models as a researcher has them while developing: in a file, in a notebook, or in one checkpoint."""

import copy
import json
import pickle
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

import rvbench
from helpers import Linear, cli, cli_json, linear_problem, refusal
from rvbench.attacks import attacks
from rvbench.attacks.pgd import PGD
from rvbench.catalogue.setup import Setup
from rvbench.core import progress
from rvbench.defenses.detectors import detectors

MODEL, X, Y = linear_problem(2)
EXACT = MODEL.exactly_robust(X, Y, 0.02).double().mean().item()
SMALL = {"dataset": "set.npz", "eps": 0.02}

ONE_STEP = """
import torch, rvbench

class OneStep(rvbench.Attack):
    share: float = 1.0

    def __call__(self, target, x, y, threat):
        x = x.requires_grad_()
        (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(target(x), y), x)
        return threat.project(x + self.share * threat.eps * gradient.sign(), around=x)
"""


@pytest.fixture(autouse=True)
def workspace(isolated):
    np.savez("set.npz", x=X.numpy(), y=Y.numpy())
    Path("net.py").write_text("from helpers import Linear\ndef build():\n    return Linear(2)\n")


def test_an_attack_from_a_file():
    Path("mine.py").write_text(ONE_STEP)
    flags = "run", "--model", "net.py:build", "--dataset", "set.npz", "--eps", 0.02, "--attack"
    (record,) = cli_json(*flags, "mine.py:OneStep")
    assert (record["attack"], record["robust_accuracy"]) == ("OneStep", EXACT)
    assert cli_json(*flags, "mine.py:OneStep", "--set", "OneStep.share=0")[0]["robust_accuracy"] == 1
    assert "Did you mean OneStep" in refusal(*flags, "mine.py:Onestep")
    assert "Known: OneStep" in refusal(*flags, "mine.py")
    Path("other.py").write_text(ONE_STEP + "\n")
    assert "both called OneStep" in refusal(*flags, "mine.py:OneStep,other.py:OneStep")


def test_a_live_model_under_attack_objects():
    before = copy.deepcopy(MODEL.state_dict())
    weak, strong, _ = rvbench.run(model=MODEL, attack=[PGD(steps=1, step_size=1e-9, random_start=False), PGD], **SMALL)
    assert (weak["defense"], weak["attack"], weak["attack_changes"]["steps"]) == ("Linear", "pgd", 1)
    assert (weak["robust_accuracy"], strong["robust_accuracy"]) == (1, EXACT)
    torch.save(Linear(2, seed=5).state_dict(), "other.pt")
    assert (
        rvbench.run(model=MODEL, attack="fgsm", weights="other.pt", allow_low_accuracy=True, **SMALL)[0][
            "clean_accuracy"
        ]
        < 1
    )
    torch.testing.assert_close(MODEL.state_dict(), before)


def test_running_a_cell_again_replaces_its_method_but_never_a_built_in_one():
    figures = []
    for share in ("1.0", "0.0"):
        cell = ONE_STEP.replace("1.0", share).replace("class One", "@rvbench.register_attack('mine')\nclass One")
        exec(cell, {"__name__": "__main__"})
        figures += [
            record["robust_accuracy"] for record in rvbench.run(model=MODEL, attack="mine", results="r", **SMALL)
        ]
    assert figures == [EXACT, 1]
    with pytest.raises(rvbench.UserError, match="taken by rvbench"):
        rvbench.register_attack("pgd")(attacks["mine"])


STATES = [Linear(2, seed=seed).state_dict() for seed in range(3)]


@pytest.mark.parametrize(
    "content",
    [
        STATES,
        {f"model{index}": state for index, state in enumerate(STATES)},
        {f"net_{index}": {"state_dict": state} for index, state in enumerate(STATES, 1)},
        {"epoch": 3, "members": STATES},
    ],
)
def test_the_state_dicts_of_one_file_are_the_members_of_an_ensemble(content):
    torch.save(content, "all.pth")
    flags = "--model", "net.py:build", "--weights", "all.pth", "--dataset", "set.npz", "--attack", "fgsm"
    members = [Linear(2, seed=seed) for seed in range(3)]
    (transfer,) = cli_json("transfer", *flags)
    assert transfer["member_clean_accuracy"] == [(each(X).argmax(1) == Y).double().mean().item() for each in members]
    (run,) = cli_json("run", *flags)
    assert run["clean_accuracy"] == (rvbench.Ensemble(members)(X).argmax(1) == Y).double().mean().item()
    assert "holds 3 networks" in cli("run", *flags).stderr


@pytest.mark.parametrize("keys", [("teacher", "student"), ("epoch_1", "epoch_2"), ("model10", "model20")])
def test_other_groups_of_state_dicts_are_no_ensemble(keys):
    torch.save(dict(zip(keys, STATES, strict=False)), "all.pth")
    assert "all.pth:KEY" in refusal("run", "--model", "net.py:build", "--weights", "all.pth", "--dataset", "set.npz")


def test_redirected_progress_is_a_few_plain_lines(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(progress, "_visible", True)
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.progress_bar("training", 3600) as bar:
        for now[0] in range(3600):
            bar.update()
            bar.refresh()
    lines = capsys.readouterr().err.split("\n")[:-1]
    assert len(lines) == 7 and all(line.startswith("training") and line.isprintable() for line in lines)


SHORT = """
import torch, rvbench

class Short(rvbench.get_defense("standard")):
    epochs: int = 1
    train_size: int = 64
    validation_size: int = 8

    def loss(self, model, batch):
        points = self.craft(rvbench.get_attack("pgd")(steps=1), model, batch.x, batch.y)
        return torch.nn.functional.cross_entropy(model(points), batch.y)
"""


def test_a_defense_from_a_file_derives_from_a_built_in_one():
    Path("short.py").write_text(SHORT)
    flags = "--defense", "short.py:Short", "--attack", "fgsm", "--n", 8
    cure = refusal("run", *flags, "--no-train").split("`")[1]
    assert cli(*shlex.split(cure)[1:]).exit_code == 0
    mine, standard = cli_json("run", *flags, "--defense", "standard", "--no-train")
    assert mine["training"] == standard["training"] | {
        "train_eps": 8 / 255,
        "schedule": "1 epoch, 64 images, adamw at 0.01 (cosine), batches of 64",
    }
    assert mine["training"]["parameters"] == sum(p.numel() for p in rvbench.load_defense("standard").parameters())
    assert "Model (Short): resnet_mini; 19,706 parameters; training radius 8/255; 1 epoch" in cli("run", *flags).stdout


def test_the_profile_fills_in_what_a_defense_object_was_not_given():
    standard = rvbench.get_defense("standard")
    (record,) = rvbench.run(standard(), "fgsm", n=4, no_train=True)
    assert (record["defense"], record["defense_changes"]) == ("standard", {})
    for given in (standard(epochs=200), standard.create("paper")):  # 200 is also the default of the class
        assert Setup(defense=given).methods.defenses["standard"]["epochs"] == 200
    (detection, _) = rvbench.detect(detectors["mae_det"], PGD(steps=2), defense=standard, n=1, eps=0, name="Ours")
    assert (detection["detector"], detection["detector_name"]) == ("mae_det", "Ours")


def test_every_call_takes_a_module_and_tensors(few_planted):
    given = {"model": MODEL, "dataset": (X, Y), "eps": 0.02}
    with torch.inference_mode():
        assert rvbench.run(**given)[0]["robust_accuracy"] == EXACT
    assert rvbench.audit(**given, nearest=0)[-1]["robust_accuracy"] == EXACT
    assert rvbench.certify(**given).certified_accuracy == EXACT
    assert rvbench.certify("net.py:build", "set.npz", 0.02).certified_accuracy == EXACT
    assert rvbench.distances(model=MODEL, dataset=(X, Y)).accuracy_at(0.02) == EXACT
    (transfer,) = rvbench.transfer(
        attack=PGD(), **given | {"model": [MODEL, Linear(2, seed=1)]}, name=["A", "B"], allow_low_accuracy=True
    )
    assert (transfer["members"], transfer["matrix"][0][0]) == (["A", "B"], EXACT)


def test_a_notebook_shows_results_as_tables():
    records = rvbench.run(model=MODEL, attack="fgsm", name="<b>Ours</b>", **SMALL)
    for result in (records, rvbench.evaluate(MODEL, (X, Y), "fgsm", 0.02), rvbench.certify(MODEL, (X, Y), 0.02)):
        assert "<table" in result._repr_html_() and f"{100 * EXACT:.1f} [" in result._repr_html_()
    assert "&lt;b&gt;Ours" in records._repr_html_() and rvbench.entries("attacks")._repr_html_() is None
    assert type(pickle.loads(pickle.dumps(records))) is list and json.loads(json.dumps(records)) == records


def test_settings_that_a_defense_does_not_use_are_not_shown():
    class Plain(rvbench.LossDefense):
        def build(self, task):
            return Linear(2)

    (record,) = rvbench.run(Plain(epochs=1), "fgsm", results="r", **SMALL)
    expected = {"architecture": "its own Linear", "parameters": 72, "train_eps": None}
    assert record["training"].items() >= expected.items()
    rvbench.leaderboard("r", html="site")
    assert "FILE.py:Plain" in Path("site/index.html").read_text()
