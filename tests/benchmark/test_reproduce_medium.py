"""The experiments of `medium`, from training to the report, with toy models on a few tiny images."""

import csv
import io
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn import functional

from helpers import Linear, cli, linear_problem
from rvbench.attacks import attacks
from rvbench.attacks.fgsm import FGSM
from rvbench.core.model import Ensemble
from rvbench.core.target import Target
from rvbench.core.threat import Threat
from rvbench.data import as_images, datasets, open_dataset
from rvbench.defenses.networks import ARCHITECTURES
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.networks.vit import ClassTokenViT
from rvbench.defenses.weight_files import read_weights
from rvbench.papers.cells import CellSpec
from rvbench.papers.experiment import load_papers
from rvbench.records.store import Store
from rvbench.reproduction.activity import _logged_losses
from rvbench.reproduction.controls import LogOddsFGSM, MarginPGD, MeanLogits, RandomMasks
from rvbench.reproduction.paper_run import PaperRun

TOY = {"train_size": 16, "validation_size": 20, "batch_size": 16, "epochs": 1}
TOY_MAE = {"pretrained": "", "grid": 2, "heads": 1, "mlp_ratio": 1, "guide_width": 2, "arch": "vit_mini"}
TOY_MAE |= {f"{part}_epochs": 1 for part in ("guide", "detector", "pretrain", "finetune")}
TOY_MAE |= {
    f"{part}_{size}": value
    for part in ("detector", "encoder", "decoder")
    for size, value in (("width", 8), ("depth", 1))
}


@pytest.fixture
def toy(monkeypatch):
    """The attacks with fixed budgets keep their names and settings, but take one step. Figures are not rendered."""
    data = open_dataset("fashion-mini")
    train, test = (as_images((functional.avg_pool2d(x, 4), y)) for x, y in (data.train[:100], data.test[:200]))
    toy = replace(data, load_train=lambda: train, load_test=lambda: test)
    for name in ("cifar10", "cifar100", "fashion-mnist"):
        monkeypatch.setitem(datasets._entries, name, lambda *_, name=name: replace(toy, name=name))
    for name in ("autoattack", "a3", "pf_a3", "cascade", "orthogonal_pgd"):
        monkeypatch.setattr(attacks[name], "__call__", lambda self, *arguments: FGSM(draws=1)(*arguments))
    monkeypatch.setattr("rvbench.evaluation.judge.DRAWS", 2)


def only_rows(monkeypatch, name, is_kept):
    (paper,) = load_papers(name)
    exhibits = {
        key: replace(each, rows=[row for row in each.rows if is_kept(row)] or each.rows[:1])
        for key, each in paper.exhibits.items()
    }
    monkeypatch.setattr("rvbench.api.reproduce.load_papers", lambda name: [replace(paper, exhibits=exhibits)])
    monkeypatch.setattr("rvbench.api.reproduce.write_report", lambda *_: None)


def reproduced(paper, settings, *flags):
    scale = ["--profile", "medium", "--n", 8, *(f"--set={name}={value}" for name, value in (TOY | settings).items())]
    result = cli("reproduce", paper, *scale, *flags, "--format", "csv")
    assert result.exit_code == 0, result.stderr
    lines = [line for line in csv.DictReader(io.StringIO(result.stdout)) if line["source"] != "published"]
    return {(line["table"], line["row"], line["column"]): line for line in lines}, scale


def test_the_masked_ensemble_is_scored_in_each_way(toy, tmp_path, monkeypatch):
    only_rows(monkeypatch, "mae", lambda row: row.get("defense", "mae_ens") == "mae_ens" and "settings" not in row)
    shown, _ = reproduced("mae", TOY_MAE, "--table", "2,scoring,active")
    ours = {
        column: line for (table, row, column), line in shown.items() if (table, row) == ("Table 2", "Masked ensemble")
    }
    counts = {column: line["scale"].split(", ")[1] for column, line in ours.items() if line["value"] != "not run"}
    assert counts == {"Standard": "n = 157", "AutoAttack 8/255": "n = 1"} | {
        "AutoAttack 4/255": "n = 1",
        "PF-A3 8/255": "n = 4",
        "cifar10 at 8/255": "n = 8",
    }
    assert not any(line["value"] == "not run" for key, line in shown.items() if "scoring" in key[0])
    assert 0 <= float(shown["Table active", "Masked ensemble", "Accuracy of p"]["value"]) <= 1
    runs = [run for run in Store(tmp_path / "results").all("runs") if run["attack"] == "autoattack"]
    ways = {
        (run["defense"], run["provenance"]["attack_settings"]["averaged"], run["outcomes"]["robust"]["draws"])
        for run in runs
    }
    assert ways == {("mae_ens", False, 2), ("mae_ens", True, 2), ("mae_ens with fixed masks", False, 1)}
    transferred = [run for run in Store(tmp_path / "results").all("runs") if run["source"]]
    assert {(run["defense"], run["n"]) for run in transferred} == {("mae_ens", 8)}
    assert sorted(run["source"] for run in transferred) == ["fat"] * 2 + ["standard"] * 4


def test_the_control_starts_from_the_fat_of_its_own_scale_and_each_row_has_its_own_model(toy, tmp_path, monkeypatch):
    only_rows(monkeypatch, "mae", lambda row: "FAT" in row["label"])
    monkeypatch.setitem(ARCHITECTURES, "vit_mini", partial(ClassTokenViT, grid=2, width=64, depth=1, heads=1))
    shown, _ = reproduced(
        "mae", TOY_MAE | {"encoder_width": 64, "mlp_ratio": 4, "epoch_size": 16}, "--table", "control"
    )
    rows = "FAT", "FAT, masked", "Ensemble from FAT"
    assert all(shown["Table control", row, "cascade"]["value"] != "not run" for row in rows)
    assert "adapts on clean" not in shown["Table control", rows[2], "cascade"]["note"]
    store, (start,) = Store(tmp_path / "results"), (tmp_path / "cache/weights").glob("fat-*.safetensors")
    runs = {run["defense"]: run for run in store.all("runs") if run["attack"] == "cascade"}
    draws = {name: run["outcomes"]["robust"]["draws"] for name, run in runs.items()}
    assert draws == {"fat": 1, "fat with random masks": 2, "mae_ens": 2}
    assert runs["mae_ens"]["provenance"]["defense_settings"]["pretrained_hash"] == read_weights(start)[1]["sha256"][:16]
    clean = [each["observed"] for each in store.all("papers") if each["job"]["kind"] == "all_clean"]
    assert {each["provenance"]["model_key"] for each in clean} == {r["provenance"]["model_key"] for r in runs.values()}


@pytest.mark.parametrize("source", ["", "timm/vit_small_patch16_224"])
def test_a_cell_keeps_a_start_that_is_no_defense(source):
    (paper,) = load_papers("mae")
    job = CellSpec(kind="robust", dataset="cifar10", defense="fat", eps=0.1, settings=(("pretrained", source),))
    assert PaperRun(paper, paper.scale("medium"), {}).settings("fat", job) == {"pretrained": source}


def test_random_masks_hide_the_ensembles_share_of_patches_anew_in_each_pass():
    vit = ClassTokenViT(Task(channels=1, height=8, width=8, classes=3), grid=4, width=8, depth=2, heads=1)
    x = torch.rand(6, 1, 8, 8, requires_grad=True)
    torch.testing.assert_close(vit.features(x, torch.randperm(16).expand(6, 16)), vit.features(x))
    first, second = (vit.patches(torch.autograd.grad(RandomMasks(vit)(x).sum(), x)[0]).any(2) for _ in range(2))
    assert first.sum(1).tolist() == [9] * 6 and len({tuple(row.tolist()) for row in (*first, *second)}) == 12


def test_a_detector_is_measured_at_its_own_threshold_with_both_controls(toy, tmp_path, monkeypatch):
    only_rows(monkeypatch, "mae", lambda row: row["label"] == "Guided detector, p = 0.5")
    shown, _ = reproduced("mae", TOY_MAE, "--table", "5-controls")
    ours = {column: line["value"] for (_, row, column), line in shown.items() if row == "Guided detector, p = 0.5"}
    assert len(ours) == 7 and "not run" not in ours.values()
    records = list(Store(tmp_path / "results").all("detections"))
    assert {record["provenance"]["defense_settings"]["threshold"] for record in records} == {"own"}
    assert float(ours["Flagged, clean"]) == 100 * records[0]["false_positive_rate"]


def test_acn_is_told_apart_from_masking_and_its_losses_are_drawn(toy, tmp_path, monkeypatch):
    only_rows(monkeypatch, "acn", lambda row: row["label"] in ("ACN, seed 0", "C-ACN, seed 0"))
    settings = {"arch": "resnet_mini", "members": 2, "epochs": 2, "pgd_margin.steps": 2}
    shown, scale = reproduced("acn", settings, "--table", "masking-cifar10", "--figure", "losses")
    assert "not run" not in {line["value"] for (_, row, _), line in shown.items() if row == "ACN, seed 0"}
    store = Store(tmp_path / "results")
    assert {run["source"] for run in store.all("runs")} == {None, "acn with mean logits"}
    (signs,) = [entry["observed"] for entry in store.all("papers") if "observed" in entry]
    assert signs["gradient_ratio"] > 0 and signs["curves"]["epoch"] == [1, 2]
    (weights,) = (tmp_path / "cache/weights").glob("acn-*.safetensors")
    assert all(epoch["gradient_ratio"] > 0 for epoch in read_weights(weights)[1]["history"])
    assert {run["provenance"]["weights_sha256"] for run in store.all("runs")} == {signs["weights_sha256"]}
    assert all(
        each["provenance"]["weights_sha256"] == signs["member_weights_sha256"] for each in store.all("transfers")
    )
    cli("tables", "acn", *scale, "--output", "out")
    assert (tmp_path / "out/acn-figure-losses.png").exists() and "L_cont" in (tmp_path / "out/acn.md").read_text()


@pytest.mark.parametrize(("curve", "rise"), [([3, 2, 1, 0.5], 0), ([3, 0.1, 1, 2.1], 2)])
def test_the_contrastive_loss_rises_from_its_lowest_and_not_from_its_start(curve, rise):
    history = [{"epoch": epoch, "classification_loss": 0, "contrastive_loss": loss} for epoch, loss in enumerate(curve)]
    assert _logged_losses(history, keep_best=True)["contrastive_rise"] == pytest.approx(rise)
    assert _logged_losses([{"epoch": 1, "loss": 1.0}], keep_best=True) == {}


@pytest.mark.parametrize(
    ("scores", "keep_best", "epoch", "rise"),
    [([0.1, 0.4, 0.3, 0.2], True, 2, 0), ([0.1, 0.4, 0.4, 0.2], True, 3, 1), ([0.1, 0.4, 0.3, 0.2], False, 4, 3)],
)
def test_the_rise_of_the_contrastive_loss_ends_at_the_epoch_that_was_kept(scores, keep_best, epoch, rise):
    history = [
        {"epoch": number, "classification_loss": 0, "contrastive_loss": loss, "validation": score}
        for number, (loss, score) in enumerate(zip([3.0, 0.0, 1.0, 3.0], scores, strict=True), 1)
    ]
    signs = _logged_losses(history, keep_best)
    assert (signs["kept_epoch"], signs["contrastive_rise"]) == (epoch, rise)


def test_the_ratio_of_gradients_is_the_median_of_training_up_to_the_kept_epoch():
    history = [
        {"epoch": number, "classification_loss": 0, "contrastive_loss": 0.0, "validation": score, "gradient_ratio": r}
        for number, (r, score) in enumerate(zip([3.0, 2.0, 0.004, 9.0, 9.0], [0, 0, 1, 0, 0], strict=True), 1)
    ]
    assert _logged_losses(history, keep_best=True)["gradient_ratio"] == 2
    del history[0]["gradient_ratio"]  # as after resuming from an older checkpoint
    assert "gradient_ratio" not in _logged_losses(history, keep_best=True)


def test_the_controls_do_not_depend_on_confidence():
    model, x, y = linear_problem(classes=2)
    threat, exact = Threat("linf", 0.02), model.exactly_robust(x, y, 0.02)
    model.weight.data *= 1e4
    assert 0 < exact.sum() < len(y)
    assert torch.equal(model(MarginPGD()(Target(model), x, y, threat)).argmax(1) == y, exact)
    members = [model, Linear(2, seed=1)]
    torch.testing.assert_close(MeanLogits(Ensemble(members))(x), (members[0](x) + members[1](x)) / 2)


@pytest.mark.parametrize("confidence", [1, 30, 1000])
def test_fgsm_on_the_log_odds_takes_the_step_of_exact_arithmetic(confidence):
    model, x, y = linear_problem()
    model.weight.data *= confidence
    weight, threat = model.weight.detach().double(), Threat("linf", 0.02)
    shares = ((x.flatten(1).double() - 0.5) @ weight.T).scatter(1, y[:, None], -torch.inf).softmax(1)
    exact = x + threat.eps * (shares @ weight - weight[y]).sign().view_as(x).float()
    torch.testing.assert_close(LogOddsFGSM()(Target(model), x, y, threat), exact)
    assert torch.allclose(FGSM()(Target(model), x, y, threat), exact) == (confidence == 1)
