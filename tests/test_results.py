"""The committed pages are what the code and the records give, and the records are of the committed weights."""

import shutil
from itertools import product

import pages
import pytest
import torch

from helpers import DEBIAN, ROOT, SHARED, cli
from rvbench import evaluate, load_defense
from rvbench.core.fingerprint import tensor_digest
from rvbench.data import open_dataset
from rvbench.defenses import defenses
from rvbench.models.named import tensors_of
from rvbench.records.store import Store

RESULTS = ROOT / "results"
BOARD = RESULTS / "quick"
FULL_DATA = {"cifar10": SHARED / "data", "fashion-mnist": DEBIAN}
MAE_PAPERS_MODELS = "mae_ens", "pgd_at", "trades", "fat", "sub_at", "las_awp", "standard"
MEDIUM_MODELS = "pgd_at", "trades", "fat", "sub_at", "las_awp", "mae_ens"


def test_the_pages_and_reports_are_up_to_date():
    assert pages.outdated() == [], "Run python measurements/pages.py."


def test_without_a_store_the_tables_are_those_of_the_best_committed_report(monkeypatch):
    monkeypatch.delenv("RVBENCH_RESULTS")
    assert cli("tables", "acn", "--format", "csv").stdout == (RESULTS / "reports/medium/acn.csv").read_text()


@pytest.mark.parametrize(("name", "eps"), [("standard", 8 / 255), ("pgd_at", 0.1)])
def test_cascade_is_never_weaker_than_pgd(name, eps):
    model, images = load_defense(name), open_dataset("fashion-mini").test[:48]
    cascade, pgd = (evaluate(model, images, attack, eps).robust for attack in ("cascade", "pgd"))
    assert pgd.any() and not (cascade & ~pgd).any()


def test_the_records_are_of_the_shipped_weights():
    recorded = {(run["defense"], run["provenance"]["weights_sha256"]) for run in Store(BOARD).all("runs")}
    assert recorded == {(name, tensor_digest(tensors_of(load_defense(name)))) for name in defenses.names()}


def test_the_committed_records_still_answer_their_command(tmp_path, monkeypatch):
    """A new setting must not change a key, or users' stores would be run again and list each model twice."""
    shutil.copytree(BOARD, tmp_path / "store")
    (release,) = {run["provenance"].get("torch") for run in Store(BOARD).all("runs")} - {None}
    monkeypatch.setattr(torch, "__version__", release)  # under another one, they are meant to be run again
    names = ",".join(defenses.names())
    flags = "--attack", "fgsm,pgd,cascade", "--eps", "8/255,0.1", "--n", 500, "--results", tmp_path / "store"
    assert " 0 job(s) left" in cli("run", "--defense", names, *flags, "--dry-run").stdout


@pytest.mark.parametrize(
    ("dataset", "name"), [*product(FULL_DATA, ["acn", "vanilla"]), ("cifar10", "fat"), ("cifar10", "mae_ens")]
)
def test_the_shipped_medium_weights_are_those_of_the_tables(dataset, name):
    if not FULL_DATA[dataset].is_dir():
        pytest.skip(f"needs {dataset}")
    model = load_defense(name, dataset=dataset, data_dir=FULL_DATA[dataset], profile="medium", no_train=True)
    runs = [run for run in Store(RESULTS).all("runs") if (run["defense"], run["profile"]) == (name, "medium")]
    assert tensor_digest(tensors_of(model)) in {run["provenance"]["weights_sha256"] for run in runs}


def test_the_records_of_medium_are_of_todays_recipes():
    runs = [
        run for run in Store(RESULTS).all("runs") if run["profile"] == "medium" and run["defense"] in defenses.names()
    ]
    assert {run["defense"] for run in runs} >= {*MEDIUM_MODELS, "acn", "vanilla"}
    assert min(run["clean_accuracy"] for run in runs) > 0.4  # no recipe collapses to near chance
    for run in runs:
        family = open_dataset(run["dataset"]).family
        settings = defenses[run["defense"]].create("medium", family, **run["defense_changes"]).keyed_settings()
        assert settings.items() <= run["provenance"]["defense_settings"].items()


@pytest.mark.parametrize(
    ("dataset", "name"),
    [*product(FULL_DATA, ["acn", "vanilla"]), *product(["cifar10"], ["acn_advt", "vanilla_advt", *MAE_PAPERS_MODELS])],
)
def test_the_shipped_small_weights_are_those_of_the_tables(dataset, name):
    if not FULL_DATA[dataset].is_dir():
        pytest.skip(f"needs {dataset}")
    model = load_defense(name, dataset=dataset, data_dir=FULL_DATA[dataset], no_train=True)
    digest = tensor_digest(tensors_of(model))
    record = next(run for run in Store(RESULTS).all("runs") if run["provenance"]["weights_sha256"] == digest)
    test = open_dataset(dataset, FULL_DATA[dataset]).test
    if name not in MAE_PAPERS_MODELS:  # the ACN paper samples its test images
        test = test.subset(torch.randperm(len(test), generator=torch.Generator().manual_seed(0)))
    x, y = test[: record["n"]]
    # Room for other masks, or for an image or two that another processor rounds differently.
    draws, room = (10, 0.025) if name == "mae_ens" else (1, 2 / record["n"])
    torch.manual_seed(0)
    right = torch.stack([model(x).argmax(1) == y for _ in range(draws)])
    assert right.float().mean().item() == pytest.approx(record["clean_accuracy"], abs=room)
