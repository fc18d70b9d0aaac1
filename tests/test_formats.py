"""Files as each released format version wrote them. Never regenerate a sample; add a folder for a new version."""

import json
import shutil

import pytest
import torch

import rvbench
from helpers import ROOT, cli, cli_json, refusal
from rvbench.defenses import defenses
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.trainer import Trainer
from rvbench.records.outcomes import Outcomes
from rvbench.records.store import Store

SAMPLES = ROOT / "tests/formats/v1"


def test_stored_results_open_whole():
    store = Store(SAMPLES / "store")
    for kind in ("runs", "transfers", "detections", "papers", "shards"):
        assert len(list(store.all(kind))) == len(list((store.folder / kind).glob("*.json"))) > 0
    for run in store.all("runs"):
        assert Outcomes.from_json(run["outcomes"]["robust"]).accuracy == run["robust_accuracy"]
    rows = cli_json("leaderboard", "--results", store.folder, "--eps", "8/255")
    assert {row["defense"]: row["robust_accuracy"] for row in rows} == {"standard": 0.125, "mae_ens": 0.53125}
    assert "37.5 [8.5, 75.5]" in cli("tables", "acn", "--table", "4", "--results", store.folder).stdout


def test_a_model_stored_without_its_description_stays_ranked_but_answers_for_no_other(tmp_path):
    shutil.copytree(SAMPLES / "own-model", tmp_path / "results")
    (known,) = Store(tmp_path / "results").all("models")
    weight = torch.arange(108.0).view(3, 36).sin()
    x = torch.arange(144.0).view(4, 1, 6, 6) % 7 / 7
    rvbench.evaluate(lambda x: x.flatten(1) @ weight.T, (x, torch.arange(4) % 3), "pgd", results="results")
    rows = {tuple(row["attacks"]): row["model"] for row in rvbench.leaderboard("results")}
    assert rows[("fgsm",)] == known["key"][:8] != rows[("pgd",)]


def test_older_records_are_read_in_todays_shape_and_keep_what_names_them():
    for kind in ("runs", "transfers"):
        files = sorted((SAMPLES / "store" / kind).glob("*.json"))
        for file, record in zip(files, Store(SAMPLES / "store").all(kind), strict=True):
            stored = json.loads(file.read_text())["record"]
            assert "training" not in stored and record["training"]["architecture"]
            assert stored.items() <= record.items() and ("success_rate" in record) == (kind == "transfers")


def test_a_model_that_was_stored_under_two_keys_has_one_row():
    rows = rvbench.leaderboard(ROOT / "results", dataset="cifar10", eps="8/255")
    (row,) = (row for row in rows if (row["profile"], row["defense_changes"]) == ("small", {"head": "linear"}))
    assert row["rank"] and len(row["attacks"]) == 3


def test_a_newer_format_is_refused_rather_than_misread(tmp_path):
    shutil.copytree(SAMPLES / "store", tmp_path / "results")
    file = next((tmp_path / "results/runs").iterdir())
    file.write_text(json.dumps({**json.loads(file.read_text()), "version": 99}))
    assert "newer rvbench" in refusal("leaderboard")


def test_stored_weights_give_their_accuracy():
    (record,) = rvbench.run("standard", "fgsm", 0, weights=SAMPLES / "standard.safetensors", n=2000)
    assert record["clean_accuracy"] == pytest.approx(0.887, abs=0.002)


def test_a_stored_checkpoint_resumes(tmp_path):
    shutil.copy(SAMPLES / "checkpoint.pt", tmp_path)
    first_epoch = torch.load(tmp_path / "checkpoint.pt")["position"]["history"][0]
    defense = defenses["standard"](arch="resnet_mini", epochs=2, optimizer="sgd", lr=1e-9)
    trainer = Trainer(
        defense, Task(1, 8, 8, 2), Split(torch.rand(20, 1, 8, 8), torch.arange(20) % 2), tmp_path, torch.device("cpu")
    )
    model = trainer.train()
    assert trainer.position.history[0] == first_epoch and len(trainer.position.history) == 2
    torch.testing.assert_close(model.head.weight, torch.load(SAMPLES / "checkpoint.pt")["model"]["head.weight"])


def test_the_other_measures_open_whole():
    folder = SAMPLES / "measures"
    for kind in ("targeted", "eight_bit", "certificates", "distances", "corruptions"):
        assert len(rvbench.load_results(folder, kind)) == len(list((folder / kind).glob("*.json"))) > 0
    assert rvbench.load_results(folder, "distances")["median"].item() == pytest.approx(0.0183, abs=1e-4)
    (row,) = rvbench.leaderboard(folder)
    assert (row["name"], row["certified_accuracy"], row["robust_accuracy"]) == ("Sample", 0.125, 0.125)
    assert [warning["code"] for warning in row["warnings"]] == ["binarization_failed"]
