"""The committed tables are what the committed records render to, and they show what each method is for."""

import csv
import re
import shutil
from dataclasses import replace
from functools import cache
from itertools import product
from statistics import mean

import pytest
import torch

from helpers import DEBIAN, ROOT, SHARED, cli, cli_json
from rvbench import evaluate, load_defense
from rvbench.core.fingerprint import tensor_digest
from rvbench.data import open_dataset
from rvbench.defenses import defenses
from rvbench.defenses.detectors import detectors
from rvbench.models.named import tensors_of
from rvbench.papers.claims import difference
from rvbench.papers.experiment import load_papers
from rvbench.papers.results import Archive, Results
from rvbench.records.store import Store
from rvbench.reports import paper_figures
from rvbench.reports.papers import FORMATS
from rvbench.reports.tables import percent

RESULTS = ROOT / "results"
BOARD = RESULTS / "quick"
REPORT = (RESULTS / "README.md").read_text()
FULL_DATA = {"cifar10": SHARED / "data", "fashion-mnist": DEBIAN}
MAE_PAPERS_MODELS = "mae_ens", "pgd_at", "trades", "fat", "sub_at", "las_awp", "standard"
MEDIUM_MODELS = "pgd_at", "trades", "fat", "sub_at", "las_awp", "mae_ens"


def test_the_leaderboard_is_rendered_from_its_records():
    assert cli("leaderboard", "--results", BOARD).stdout == (BOARD / "leaderboard.md").read_text()


@pytest.mark.parametrize("eps", ["8/255", "0.1"])
def test_every_defense_faced_every_attack(eps):
    rows = cli_json("leaderboard", "--results", BOARD, "--eps", eps)
    assert sorted(row["defense"] for row in rows) == defenses.names()
    assert all(list(row["attacks"]) == ["cascade", "fgsm", "pgd"] for row in rows)


@pytest.mark.parametrize(("name", "eps"), [("standard", 8 / 255), ("pgd_at", 0.1)])
def test_cascade_is_never_weaker_than_pgd(name, eps):
    model, images = load_defense(name), open_dataset("fashion-mini").test[:48]
    cascade, pgd = (evaluate(model, images, attack, eps).robust for attack in ("cascade", "pgd"))
    assert pgd.any() and not (cascade & ~pgd).any()


def test_no_record_has_cascade_weaker_than_pgd():
    rows = cli_json("leaderboard", "--results", BOARD)
    assert len(rows) == 2 * len(defenses.names())
    assert [row["defense"] for row in rows if row["attacks"]["cascade"] > row["attacks"]["pgd"]] == []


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


def test_adversarial_training_beats_standard_by_20_points():
    robust = {
        row["defense"]: row["robust_accuracy"] for row in cli_json("leaderboard", "--results", BOARD, "--eps", 0.1)
    }
    for name in ("pgd_at", "trades", "fat", "sub_at", "las_awp", "eat", "acn_advt", "vanilla_advt"):
        assert robust[name] >= robust["standard"] + 0.2


@pytest.mark.parametrize("paper", ["mae", "acn"])
def test_every_cell_and_claim_is_measured(paper):
    lines = list(csv.DictReader((RESULTS / "reports" / "small" / f"{paper}.csv").read_text().splitlines()))
    assert any(line["source"] == "published" for line in lines)
    assert [line for line in lines if line["value"] == "not run"] == []


def test_dverge_and_trs_transfer_less_than_vanilla():
    records = {r["ensemble"]: r for r in Store(BOARD).all("transfers") if (r["attack"], r["eps"]) == ("pgd", 0.1)}
    assert min(records[name]["ci95"][0] for name in ("dverge", "trs")) > records["vanilla"]["ci95"][1]


def test_detectors_notice_an_unaware_attack():
    records = [record for record in Store(RESULTS / "detectors").all("detections") if not record["aware"]]
    assert {record["detector"] for record in records} == set(detectors.names())
    assert all(record["auroc_ci95"][0] > 0.6 for record in records)


def row(*cells):
    return f"| {' | '.join(cells)} |"


@pytest.mark.parametrize(("label", "eps"), [("8/255", 8 / 255), ("0.1", 0.1)])
def test_the_reports_transfer_table_is_its_records(label, eps):
    records = {r["ensemble"]: r for r in Store(BOARD).all("transfers") if (r["attack"], r["eps"]) == ("pgd", eps)}
    names = "vanilla", "acn", "adp", "dverge", "trs", "empir", "vanilla_advt", "acn_advt"
    assert row("Radius", *(f"`{name}`" for name in names)) in REPORT
    assert row(label, *(f"{100 * records[name]['average_transfer_robustness']:.1f}" for name in names)) in REPORT


@pytest.mark.parametrize("label", ["Unaware", "Aware"])
def test_the_reports_detector_table_is_its_records(label):
    stored = Store(RESULTS / "detectors").all("detections")
    records = sorted((r for r in stored if r["aware"] == (label == "Aware")), key=lambda r: r["detector"])
    assert row("Attacker", *(f"`{r['detector']}`" for r in records)) in REPORT
    assert row(label, *("{:.2f} [{:.2f}, {:.2f}]".format(r["auroc"], *r["auroc_ci95"]) for r in records)) in REPORT


@pytest.mark.parametrize("attack", ["fgsm", "pgd"])
def test_the_reports_variant_table_is_its_records(attack):
    records = [r for r in Store(RESULTS / "variants").all("transfers") if r["attack"] == attack]
    records.sort(key=lambda r: r["provenance"]["defense_settings"].get("diversity_weight", 0))
    assert row(attack, *(percent(r["average_transfer_robustness"], r["ci95"]) for r in records)) in REPORT


def test_the_reports_fine_tuning_variants_are_their_records():
    *records, medium = sorted(Store(RESULTS / "variants").all("runs"), key=lambda r: r["profile"] == "medium")
    clean, robust = (
        percent(medium["clean_accuracy"], medium["clean_ci95"]),
        percent(medium["robust_accuracy"], medium["ci95"]),
    )
    assert len(records) == 6 and f"it gives {clean} clean and {robust} under" in REPORT
    for r in records:
        changes = ", ".join(f"`{key}={str(value).lower()}`" for key, value in sorted(r["defense_changes"].items()))
        figures = percent(r["clean_accuracy"], r["clean_ci95"]), percent(r["robust_accuracy"], r["ci95"])
        assert row(changes or "None", *figures) in REPORT


@cache
def at_medium(name):
    (paper,) = load_papers(name)
    return paper, Results(Archive(Store(RESULTS)), paper, paper.scale("medium"))


def measured_cells(results, *specs):
    return [percent(v.share, v.interval) if v else "not run" for v in map(results.under_protocol, specs)]


def model_row(name, table="Table 2", clean_column="Standard", attacked_column="PF-A3 8/255"):
    paper, results = at_medium("mae")
    cells = paper.exhibits[table].cells(results.scale)
    specs = {cell.column: cell.spec for cell in cells if cell.spec.defense == name}
    clean, attacked = specs[clean_column], specs[attacked_column]
    printed = [paper.published_by_spec[spec] for spec in (replace(clean, kind="clean"), attacked)]
    return row(f"`{name}`", *measured_cells(results, clean, attacked, attacked.strongest), *map(str, printed))


def test_the_headline_table_is_its_records():
    shown = [line for line in (ROOT / "README.md").read_text().splitlines() if line.startswith("| `")]
    assert shown == [model_row("fat"), model_row("mae_ens")]


@pytest.mark.parametrize("name", MEDIUM_MODELS)
def test_the_reports_table_of_models_at_medium_is_its_records(name):
    assert model_row(name) in REPORT


def test_the_reports_table_of_autoattack_and_a3_at_medium_is_its_records():
    paper, results = at_medium("mae")
    specs = {(cell.spec.defense, cell.column): cell.spec for cell in paper.exhibits["Table 2"].cells(results.scale)}
    rows = []
    for name in ("pgd_at", "mae_ens"):
        attacked = [specs[name, f"{attack} 8/255"] for attack in ("AutoAttack", "A3")]
        printed = [str(paper.published_by_spec[spec]) for spec in attacked]
        rows.append(row(f"`{name}`", *measured_cells(results, *attacked), *printed))
    assert table_lines("### AutoAttack and A3 at `medium`") == rows


@pytest.mark.parametrize("paper", ["acn", "mae"])
def test_every_cell_that_medium_does_not_leave_out_is_stored(paper):
    assert "To fill what has not been run" not in (RESULTS / "reports" / "medium" / f"{paper}.md").read_text()


def ablation_row(change):
    paper, results = at_medium("mae")
    cells = (
        cell for name in ("Table 4a", "Table 4b", "Figure 6") for cell in paper.exhibits[name].cells(results.scale)
    )
    specs = {cell.column: cell.spec for cell in cells if dict(cell.spec.settings) == change}
    label = ", ".join(f"`{key}={value}`" for key, value in change.items()) or "None"
    return row(label, *measured_cells(results, specs["Standard"], specs["PF-A3"], specs["PF-A3"].strongest))


ABLATIONS = (
    {},
    {"fusion": "average"},
    *({"mask_ratio": ratio} for ratio in (0.25, 0.6, 0.8)),
    {"head": "linear"},
    {"head": "linear", "contrastive_weight": 0},
)


def test_the_reports_ablations_at_medium_are_their_records():
    assert table_lines("### Ablations at `medium`") == [ablation_row(change) for change in ABLATIONS]


def test_the_reports_table_of_cifar100_at_medium_is_its_records():
    rows = [model_row(name, "Table 3", "cifar100 Standard", "cifar100 PF-A3") for name in ("pgd_at", "fat", "mae_ens")]
    assert table_lines("### CIFAR-100 at `medium`") == rows


def detector_row(label, name):
    paper, results = at_medium("mae")
    cells = paper.exhibits["Table 5-seeds"].cells(results.scale)
    seeds = [{cell.column: cell for cell in cells if cell.row == f"{label}, seed {seed}"} for seed in range(3)]
    figures = []
    for eps in ("2/255", "4/255"):
        attacked = [[seed[f"{attack} {eps}"] for attack in ("AutoAttack", "A3", "PF-A3")] for seed in seeds]
        values = [[results.under_protocol(each[0].spec), results.worst_case(each)] for each in attacked]
        unaware, worst = (percent(mean(value.share for value in column)) for column in zip(*values, strict=True))
        figures += [str(paper.published_by_spec.get(replace(attacked[0][0].spec, settings=()))), unaware, worst]
    return row(name, *figures)


DETECTOR_ROWS = {
    "Odds": "`odds`",
    "NIC": "`nic`",
    "GAT": "`gat`",
    "JTLA": "`jtla`",
    "Guided detector": "`mae_det`",
    "Guided detector, p = 0.5": "`mae_det`, p = 0.5",
}


def test_the_reports_table_of_detectors_at_medium_is_its_records():
    assert table_lines("### The detectors at `medium`") == [detector_row(*each) for each in DETECTOR_ROWS.items()]


def test_the_reports_ways_of_scoring_are_their_records():
    paper, results = at_medium("mae")
    cells = paper.exhibits["Table scoring"].cells(results.scale)
    values = {cell.row: results.under_protocol(cell.spec) for cell in cells}
    assert "\n".join(row(way, str(v.n), percent(v.share, v.interval)) for way, v in values.items()) in REPORT


@pytest.mark.parametrize(("label", "model"), [("Without diversity", "baseline"), ("DVERGE", "dverge")])
def test_the_reports_control_of_transfer_is_its_records(label, model):
    records = {r["attack"]: r for r in Store(RESULTS / "control").all("transfers") if r["ensemble"].endswith(model)}
    figures = [percent(records[name]["average_transfer_robustness"], records[name]["ci95"]) for name in ("fgsm", "pgd")]
    assert row(label, *figures) in REPORT


def test_the_reports_control_of_nic_is_its_record():
    (record,) = (r for r in Store(RESULTS / "control").all("detections") if not r["aware"])
    assert (record["detector"], record["attack"], record["eps"]) == ("nic", "autoattack", 8 / 255)
    assert f"detector reaches {percent(record['balanced_accuracy'], record['balanced_accuracy_ci95'])}." in REPORT


def table_lines(heading):
    section = REPORT.split(f"\n{heading}\n")[1].split("\n#")[0]
    return [line for line in section.splitlines() if line.startswith("| ")][1:]


def attack_column(label):
    return re.sub("[Ww]orst case at", "PGD", label)


def acn_cells(suffix=""):
    paper, results = at_medium("acn")
    tables = (paper.exhibits[f"Table {name}{suffix}"].cells(results.scale) for name in ("seeds", "masking"))
    return {(cell.row, cell.column): cell for table in tables for cell in table}


def acn_value(cells, row_name, label):
    _, results = at_medium("acn")
    cell = cells[row_name, attack_column(label)]
    return results.worst_case([cell]) if "worst" in label.lower() else results.under_protocol(cell.spec)


def acn_over_seeds(cells, label, seeds):
    pairs = [[acn_value(cells, f"{name}, seed {seed}", label) for name in ("ACN", "Vanilla")] for seed in range(seeds)]
    acn, plain = (f"{100 * mean(each.share for each in side):.1f}" for side in zip(*pairs, strict=True))
    by_seed = ", ".join(f"{100 * (first.share - second.share):z.1f}" for first, second in pairs)
    return plain, acn, by_seed, percent(*difference(pairs))


def test_the_reports_table_of_acn_at_medium_is_its_records():
    cells, lines = acn_cells(), table_lines("### ACN on Fashion-MNIST")
    assert len(lines) == 9
    for line in lines:
        label = line.split(" | ")[0][2:]
        assert line == row(label, *acn_over_seeds(cells, label, 3))


def test_the_reports_table_of_acn_on_cifar10_at_medium_is_its_records():
    paper, _ = at_medium("acn")
    cells, lines = acn_cells("-cifar10"), table_lines("### ACN on CIFAR-10")
    assert len(lines) == 8
    for line in lines:
        label = line.split(" | ")[0][2:]
        specs = [cells[f"{method}, seed 0", attack_column(label)].spec for method in ("Vanilla", "ACN")]
        specs = [replace(spec, settings=(), kind=spec.kind.removeprefix("all_")) for spec in specs]
        printed = [str(paper.published_by_spec.get(spec, "")) if "orst" not in label else "" for spec in specs]
        assert line == row(label, *acn_over_seeds(cells, label, 3), *printed)


def test_the_figure_of_transfer_prints_the_figures_of_the_table(monkeypatch, tmp_path):
    """One mean is 39.85, which rounds either way by the order in which it is summed."""
    paper, results = at_medium("acn")
    drawn = []
    monkeypatch.setattr(paper_figures, "save_figure", lambda figure, path: drawn.extend(figure.axes))
    paper_figures.draw(results, paper.exhibits["Figure transfer"], tmp_path / "transfer.png")
    cells = paper.exhibits["Table 5"].cells(results.scale)
    assert {axes.get_title(): [text.get_text() for text in axes.texts] for axes in drawn} == {
        name: [percent(results.under_protocol(cell.spec).share) for cell in cells if cell.column == name]
        for name in ("FGSM", "PGD")
    }


@pytest.mark.parametrize(("dataset", "name"), list(product(FULL_DATA, ["acn", "vanilla"])))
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


@pytest.mark.parametrize("table_format", FORMATS)
@pytest.mark.parametrize(("paper", "profile"), list(product(["acn", "mae"], [None, "small"])))
def test_the_papers_tables_are_rendered_from_the_packaged_records(paper, profile, table_format, monkeypatch):
    monkeypatch.delenv("RVBENCH_RESULTS")
    committed = RESULTS / "reports" / (profile or "medium") / f"{paper}.{FORMATS[table_format]}"
    printed = cli("tables", paper, "--format", table_format, *(["--profile", profile] if profile else [])).stdout
    assert printed.splitlines() == committed.read_text().splitlines()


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
