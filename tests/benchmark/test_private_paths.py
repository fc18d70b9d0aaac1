"""No path or user's name reaches a record, a report or the page."""

import csv
import json
from pathlib import Path

import pytest
import torch
from paper_stores import fill, first_right
from torch import nn

import rvbench
from helpers import linear_problem
from rvbench.core.privacy import without_paths
from rvbench.defenses import defenses
from rvbench.models.names import model_name
from rvbench.papers import results as paper_results
from rvbench.records import store

MODEL, X, Y = linear_problem(2, n=8)
STORE = store.Store(Path("store"))


def published(*folders):
    return "".join(path.read_text() for each in folders for path in Path(each).rglob("*.[jhmtc]*") if path.is_file())


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("Choose with --weights /home/alice/run/best.pt:KEY.", "Choose with --weights .../best.pt:KEY."),
        ("net(root=/home/alice, init=~/a/b.pt)", "net(root=..., init=.../b.pt)"),
        ("net(root=/scratch/carol/)", "net(root=...)"),
        ("It is in /Users/alice.", "It is in ...."),
        ("[PosixPath('/a/b/c.pt'), '../alice/d.pt', '~alice/e']", "[PosixPath('.../c.pt'), '.../d.pt', '.../e']"),
        ("/mnt/My Drive/alice/x.pt and /a/b at 8/255", ".../x.pt and .../b at 8/255"),
        (r"C:\Users\Alice Smith\x.pt", ".../x.pt"),
        ("file:///home/alice/x.pt", ".../x.pt"),
        ("hf:/home/alice/vit", "hf:.../vit"),
        ("net(init=home/alice/a.pt, root=./runs/Carol_2/b)", "net(init=.../a.pt, root=.../b)"),
        (r"It is in 'runs\carol\a.pt' and in data/carol.", "It is in '.../a.pt' and in ...."),
    ],
)
def test_a_path_is_cut_to_its_last_part(text, public, monkeypatch):
    monkeypatch.setenv("USER", "carol")
    assert without_paths({"a": [text]}) == {"a": [public]} and without_paths(public) == public


@pytest.mark.parametrize(
    "text", ["8/255", "hf:org/vit", "run1/best.pt", "https://a.org/b/c", "x /255, a/b", "a / b", "carols/a"]
)
def test_other_text_stays(text, monkeypatch):
    monkeypatch.setenv("USER", "carol")
    assert without_paths(text) == text


@pytest.mark.parametrize(
    ("weights", "shown"),
    [
        ("/home/alice/best.pt", "best.pt"),
        ("home/alice/run/best.pt", "run/best.pt"),
        ("/scratch/carol_runs/best.pt", "best.pt"),
        ("/scratch/carol/run/best.pt", "run/best.pt"),
        ("a/b/best.pt", "a/b/best.pt"),
    ],
)
def test_a_name_has_no_home_folder(weights, shown, monkeypatch):
    monkeypatch.setenv("USER", "carol")
    assert model_name("net.py:build", Path(weights), {}, False) == f"net:build({shown})"


def test_records_and_the_page_have_no_path(tmp_path):
    (home := tmp_path / "home" / "alice").mkdir(parents=True)
    torch.save(MODEL.state_dict(), home / "best.pt")
    (home / "net.py").write_text(
        "import torch, helpers\n"
        "class Broken(torch.autograd.Function):\n"
        "    forward = staticmethod(lambda ctx, x: x.clone())\n"
        "    backward = staticmethod(lambda ctx, g: open(__file__ + '.missing'))\n"
        "class Net(helpers.Linear):\n"
        "    def forward(self, x): return super().forward(Broken.apply(x))\n"
        "def build(init): return Net(2)\n"
    )
    flags = {"model": f"{home}/net.py:build", "weights": home / "best.pt", "model_args": {"init": home / "a.pt"}}
    first, again = (rvbench.run(attack="square", eps=0, dataset=(X, Y), results="store", **flags) for _ in range(2))
    rvbench.leaderboard("store", html="site")
    assert first[0]["defense"] == "net:build(best.pt, init=.../a.pt)" and again[0]["cached"]
    assert ".../net.py.missing" in published("site")
    assert "alice" not in published("store", "site") + json.dumps([first, again])


class Widened(rvbench.LossDefense):
    width_file: str = ""

    def build(self, task):
        width = int(Path(self.width_file).read_text())
        return nn.Sequential(nn.Flatten(), nn.Linear(36, width), nn.Linear(width, task.classes))


def test_a_weight_file_has_no_path_and_loads_where_its_defense_needs_one(tmp_path, monkeypatch):
    monkeypatch.setitem(defenses._entries, "widened", Widened)
    (home := tmp_path / "home" / "alice").mkdir(parents=True)
    (home / "width.txt").write_text("3")
    flags, settings = {"dataset": linear_problem(2)[1:], "profile": "quick"}, {"width_file": str(home / "width.txt")}
    (trained,) = rvbench.train("widened", settings=settings | {"epochs": 1}, **flags)
    assert b"alice" not in Path(trained["weights"]).read_bytes()
    cached = rvbench.load_defense("widened", settings=settings | {"epochs": 1}, no_train=True, **flags)
    flags["weights"] = trained["weights"]
    with pytest.raises(rvbench.UserError, match="width_file"):
        rvbench.load_defense("widened", **flags)
    assert torch.equal(rvbench.load_defense("widened", settings=settings, **flags)(X), cached(X))
    with pytest.raises(rvbench.UserError, match="fixes the settings"):
        rvbench.load_defense("widened", settings=settings | {"epochs": 2}, **flags)


def test_choosing_one_of_two_sets_of_weights_leaks_nothing(tmp_path):
    (home := tmp_path / "home" / "alice").mkdir(parents=True)
    torch.save({"state_dict": MODEL.state_dict(), "state_dict_ema": MODEL.state_dict()}, home / "best.pt")
    flags = {"model": "helpers:Linear", "model_args": {"classes": 2}, "dataset": (X, Y), "results": "store"}
    with pytest.raises(rvbench.UserError, match=r"best\.pt:state_dict_ema"):
        rvbench.run(attack="fgsm", weights=home / "best.pt", **flags)
    rvbench.run(attack="fgsm", weights=f"{home}/best.pt:state_dict_ema", **flags)
    rvbench.leaderboard("store", html="site")
    assert "best.pt:state_dict_ema" in published("site") and "alice" not in published("store", "site")


@pytest.mark.parametrize("is_older", [False, True])
def test_an_entry_finds_its_record_whose_settings_hold_a_path(is_older, monkeypatch):
    record = {"attack": "pgd", "norm": "linf", "eps": 0, "outcomes": {}, "provenance": {"file": "/home/alice/x.pt"}}
    with monkeypatch.context() as older:
        for module in (store, paper_results) if is_older else ():
            older.setattr(module, "without_paths", lambda value: value)
        STORE.write("runs", "key", record)
        name = paper_results.fingerprint(record)
    assert paper_results.Archive(STORE).records[name] == (record if is_older else without_paths(record))


def test_variants_of_a_paper_stay_apart_although_their_paths_are_cut():
    variants = {"40.00": {"pretrained": "/home/alice/a/vit.pt"}, "70.00": {"pretrained": "/home/alice/b/vit.pt"}}
    for value, settings in variants.items():
        fill(STORE, "mae", "Table 2", lambda job, value=value: first_right(float(value)), settings=settings)
    for value, settings in variants.items():
        text = rvbench.tables("mae", table="2", table_format="csv", settings=settings, results="store", output="out")
        lines = [line for line in csv.DictReader(text.splitlines()) if line["source"] == "worst case"]
        assert {line["value"] for line in lines} - {"not run"} == {value}
    rvbench.leaderboard("store", html="site")
    assert ".../vit.pt" in published("out") and "alice" not in published("store", "out", "site")


def test_the_page_cuts_the_paths_of_an_older_store():
    rvbench.run(model=MODEL, attack="fgsm", dataset=(X, Y), results="store")
    (file,) = Path("store/runs").iterdir()
    stored = json.loads(file.read_text())
    warning = {"code": "weights_chosen", "message": "Choose with --weights /home/alice/best.pt:KEY."}
    stored["record"] |= {"defense": "net:build(init=/home/alice/a.pt)", "warnings": [warning]}
    file.write_text(json.dumps(stored | {"crc32": store._checksum(stored["record"])}))
    rows = rvbench.leaderboard("store", html="site")
    assert ".../best.pt:KEY" in published("site") and "alice" not in published("site") + json.dumps(rows)
    assert rvbench.compare(rows[0]["defense"], rows[0]["defense"], "store")[0]["difference"] == 0
