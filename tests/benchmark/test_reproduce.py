import csv
import io
from dataclasses import replace

import pytest
import torch

import rvbench
from helpers import cli, cli_json, refusal
from rvbench.catalogue.methods import recipe_for
from rvbench.data import open_dataset
from rvbench.defenses import defenses, recipes
from rvbench.defenses.mae.guide import Guide, guided_grad_cam
from rvbench.defenses.mae.last_stage import LastStageRecipe, sharing_stages
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.networks.vit import Patches
from rvbench.papers.experiment import load_papers
from rvbench.records.store import Store
from rvbench.reproduction.observations import joined
from rvbench.reproduction.paper_run import PaperRun


@pytest.mark.parametrize("profile", ["quick", "small", "medium", "paper"])
def test_every_job_names_real_methods_and_settings(profile):
    for paper in load_papers("all"):
        paper_run = PaperRun(paper, paper.scale(profile), {})
        jobs = {
            replace(job, eps=0, dataset="") for each in paper.exhibits.values() for job in each.jobs(paper_run.scale)
        }
        paper_run.check(jobs)
        assert not (paper.random_images and any(job.detector for job in jobs))  # `detect` takes the first n


@pytest.mark.parametrize("profile", ["quick", "small", "paper"])
def test_acn_rows_have_the_lambda_of_their_label(profile):
    (paper,) = load_papers("acn")
    for name in ("Table 2", "Table 3", "Table 4", "Table 6", "Table autoattack"):
        for cell in paper.exhibits[name].cells(paper.scale(profile)):
            if "ACN" in cell.row:
                family = "fashion" if "fashion" in cell.spec.dataset else ""
                assert defenses[cell.spec.defense].create(profile, family).diversity_weight == float(
                    cell.row.split()[1]
                )


def test_a_table_is_planned_run_under_its_protocol_and_resumed(tmp_path):
    flags = "acn", "--table", "4", "--profile", "quick", "--n", 4
    plan = cli_json("reproduce", *flags, "--dry-run")
    assert [(record["job"], record["jobs_done"]) for record in plan] == [("evaluate", 0)] * 12
    assert not (tmp_path / "results").exists()

    printed = cli("reproduce", *flags, "--format", "csv")
    assert printed.exit_code == 0 and "not run" not in printed.stdout
    runs = [run for run in Store(tmp_path / "results").all("runs") if run["attack"] == "pgd"]
    shown = {(line["row"], line["column"]): line["value"] for line in csv.DictReader(io.StringIO(printed.stdout))}
    assert len(runs) == 6
    for run in runs:
        origin, row = run["provenance"], {"acn": "ACN 0.02", "vanilla": "Vanilla"}[run["defense"]]
        assert (origin["attack_settings"]["steps"], origin["attack_settings"]["step_size"]) == (20, 1 / 3)
        assert origin["includes_eps"] is None
        assert origin["data_sha256"] != open_dataset("fashion-mini").test.first(4).digest
        assert float(shown[row, f"PGD {run['eps']}"]) == 100 * run["robust_accuracy"]
    cli("tables", "acn", "--output", "again")
    assert (tmp_path / "results/reports/quick-n4/acn.md").read_text() == (tmp_path / "again/acn.md").read_text()

    stored = {file: file.stat().st_mtime_ns for file in (tmp_path / "results").rglob("*.json")}
    assert cli("reproduce", *flags, "--format", "csv").stdout == printed.stdout
    assert stored == {file: file.stat().st_mtime_ns for file in (tmp_path / "results").rglob("*.json")}


DETECTION_PAPER = """
title = "A detector"
protocol = ""
images = { quick = 8 }
random_images = false
attack_settings = { orthogonal_pgd = { steps = 2 } }
claims = []
defaults = { kind = "detection", dataset = "cifar10", defense = "standard", eps = "8/255" }

[[exhibits]]
name = "Table 1"
title = "Detection"
turn = 1
figure = "auroc"
rows = [{ label = "mae_det", detector = "mae_det" }]
columns = [{ label = "fgsm", attack = "fgsm" }, { label = "pgd", attack = "pgd" }]
"""


def test_a_detection_table_shows_what_detect_measures(tmp_path, monkeypatch):
    """The paper's own table takes minutes, so this one has cheaper attacks and a detector that is shipped."""
    (tmp_path / "mae.toml").write_text(DETECTION_PAPER)
    monkeypatch.setattr("rvbench.papers.experiment.FOLDER", tmp_path)
    monkeypatch.setattr("rvbench.papers.experiment.Paper.published", lambda paper, exhibit: {})
    printed = cli("reproduce", "mae", "--profile", "quick", "--format", "csv")
    assert printed.exit_code == 0, printed.stderr
    shown = [float(line["value"]) for line in csv.DictReader(io.StringIO(printed.stdout))]
    flags = "--attack", "fgsm,pgd", "--eps", "8/255", "--n", 8, "--set", "orthogonal_pgd.steps=2"
    records = cli_json("detect", "--detector", "mae_det", *flags)
    assert [(record["aware"], record["cached"]) for record in records] == [(False, True), (False, True), (True, True)]
    assert shown == pytest.approx([100 * record["auroc"] for record in records], abs=0.01)
    assert len(set(shown)) == 3, "The attacks must score differently, or cells could be swapped unnoticed."


def test_a_dry_run_names_each_variant_and_counts_shared_work_once():
    plan = cli_json("reproduce", "mae", "--table", "5,6", "--profile", "quick", "--n", 4, "--dry-run")
    rows = [(row["job"], row["defense"], row["attack"], row["eps"]) for row in plan]
    assert len(set(rows)) == len(rows) and ("train", "odds on fashion-mini", None, None) in rows


def test_the_space_of_a_detector_is_drawn_from_an_attack(tmp_path):
    brief = (f"--set=mae_det.{each}" for each in ("guide_epochs=1", "detector_epochs=1", "train_size=32"))
    cli_json("reproduce", "mae", "--figure", "7", "--profile", "quick", "--n", 8, *brief)
    drawn = [entry["observed"] for entry in Store(tmp_path / "results").all("papers")]
    assert drawn and all(each["clean"] == 8 < len(each["points"]) <= 16 for each in drawn)


def test_a_missing_model_fails_its_own_figure_only(tmp_path):
    result = cli("reproduce", "mae", "--table", "1", "--figure", "1,5", "--profile", "quick", "--no-train")
    assert result.exit_code == 2 and "Figure 5" in result.stderr and "no weights of mae_ens" in result.stderr
    assert "Detector" in result.stdout and "not run" not in result.stdout
    assert [file.name for file in (tmp_path / "results").rglob("*.png")] == ["mae-figure-1.png"]


def test_mistakes_are_refused_before_any_work():
    quick = "reproduce", "acn", "--profile", "quick"
    assert "itself sets steps of pgd" in refusal(*quick, "--set", "pgd.steps=1")
    assert "epochs" in refusal(*quick, "--set", "epocs=1")
    assert "4a" in refusal(*quick, "--figure", "9")
    assert "not both" in refusal(*quick, "--workers", 2, "--ray-address", "local")


@pytest.mark.parametrize(
    "variant",
    [{"mask_ratio": 0.7, "fusion": "average"}, {"frozen_encoders": False, "finetune_attack": "untargeted"}],
)
def test_starting_from_the_earlier_stages_gives_the_same_weights(variant):
    data, cpu = open_dataset("fashion-mini"), torch.device("cpu")
    tiny = {f"{stage}_epochs": 1 for stage in ("guide", "detector", "pretrain", "finetune")}
    tiny |= {"train_size": 32, "batch_size": 16, "validation_size": 8, **variant}
    recipe = replace(recipe_for("mae_ens", data, "quick", tiny), test_accuracy=lambda model: {})
    short = sharing_stages(recipe, defenses["mae_ens"].create("quick", "fashion"))
    assert isinstance(short, LastStageRecipe) and short.key == recipe.key != short.base.key
    assert short.with_images(None).base.training_images is None  # or they would travel to a worker twice
    reused, scratch = recipes.obtain(short, cpu), recipes.obtain(recipe, cpu, retrain=True)
    torch.testing.assert_close(reused.model.state_dict(), scratch.model.state_dict(), rtol=0, atol=0)
    assert reused.description["history"] == scratch.description["history"]


def test_guided_grad_cam_agrees_with_autograd():
    guide, x = Guide(Task(1, 16, 16, 10), 4), torch.rand(3, 1, 16, 16)
    maps = guide.activations(x)[-1]
    (gradient,) = torch.autograd.grad(guide.head(maps.flatten(1)).amax(1).sum(), maps)
    coarse = torch.einsum("bc,bchw->bhw", gradient.mean((2, 3)), maps).relu()[:, None]
    expected = torch.nn.functional.interpolate(coarse, 16, mode="bilinear") * guide.guided_backpropagation(x)
    assert expected.any()
    torch.testing.assert_close(guided_grad_cam(guide, x), expected, atol=1e-12, rtol=1e-3)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 10, 13)])
def test_patches_join_into_their_image(shape):
    patches, x = Patches(Task(*shape, 10), 4), torch.rand(2, *shape)
    assert torch.equal(joined(patches, patches(x), x), x)


def test_a_seed_cannot_replace_the_cells_of_seed_0(tmp_path):
    with pytest.raises(TypeError, match="seed"):
        rvbench.reproduce("acn", table="3", profile="quick", n=4, seed=1, dry_run=True, results=tmp_path)
