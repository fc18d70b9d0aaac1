import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from masking import Noisy
from PIL import Image

import rvbench
from helpers import ROOT, cli, cli_json, linear_problem, refusal
from rvbench.records.masking_checks import findings_between
from rvbench.records.outcomes import Outcomes
from rvbench.reports.latex import tabular
from rvbench.reports.spreadsheets import csv_of
from rvbench.reports.tables import Table

CONTRACT = {"defense", "dataset", "profile", "attack", "norm", "eps", "n", "seed", "clean_accuracy", "robust_accuracy"}
CONTRACT |= {"ci95", "forward_passes", "backward_passes", "seconds", "cached", "warnings"}


@pytest.fixture
def own(tmp_path):
    """Flags for a linear model in a file, with the model and its data."""
    model, x, y = linear_problem(n=80)
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
    (tmp_path / "net.py").write_text(
        f"import sys\nsys.path.insert(0, {str(ROOT / 'tests')!r})\nfrom helpers import Linear\nfrom masking import *\n"
        "def plain(): return Linear()\n"
        "def other(): return Wrapped(Linear(), lambda m, x: m(x) + torch.arange(10) / 9)\n"
        "def noisy(): return Noisy(Linear(), 0.05)\n"
        "def masked(mask): return Wrapped(Linear(), MASKS[mask])\n"
    )
    return lambda name: ("--model", f"net.py:{name}", "--dataset", "data.npz"), model, x, y


def test_the_main_job():
    (record,) = cli_json("run", "--defense", "mae_ens", "--attack", "autoattack", "--eps", "8/255", "--n", 2)
    assert set(record) >= CONTRACT and record["warnings"] == []
    assert (record["dataset"], record["profile"], record["n"], record["eps"]) == ("fashion-mini", "quick", 2, 8 / 255)
    assert "rand version" in record["notes"][0]["message"]
    assert record["backward_passes"] >= 101 * 20


def test_a_grid_has_exact_counts_and_is_answered_from_the_store(own):
    flags, model, x, y = own
    command = ("run", *flags("plain"), "--attack", "fgsm,cascade", "--eps", "0.02,0.01")
    records, again = cli_json(*command), cli_json(*command)
    assert [(r["eps"], r["attack"]) for r in records] == [
        (e, a) for e in (0.01, 0.02) for a in ("fgsm", "cascade", "worst_case")
    ]
    for record in records[2::3]:
        assert record["robust_accuracy"] == model.exactly_robust(x, y, record["eps"]).sum().item() / 80
    assert (records[0]["forward_passes"], records[0]["backward_passes"]) == (80, 80)
    assert records[3]["forward_passes"] == records[0]["robust_accuracy"] * 80  # only what the smaller radius left
    assert [{**record, "cached": True} for record in records] == again != records


def test_curves_never_rise_even_for_a_noisy_model_and_a_weak_attack(own, tmp_path):
    radii = ",".join(f"{eps:.5f}" for eps in np.linspace(0.01, 0.0102, 8))
    records = cli_json("run", *own[0]("noisy"), "--attack", "ll_fgsm", "--eps", radii, "--plot", "curve.png")
    curve = [records[0]["clean_accuracy"], *(record["robust_accuracy"] for record in records)]
    assert curve == sorted(curve, reverse=True) and curve[-1] < curve[0]
    assert Image.open(tmp_path / "curve.png").width > 500


def test_source_crafts_on_one_model_and_scores_on_another():
    run = "run", "--defense", "pgd_at", "--attack", "fgsm", "--eps", "0.1", "--n", 32
    (direct,) = cli_json(*run)
    records = cli_json(*run, "--attack", "ll_fgsm", "--source", "standard", "--show", "examples.png")
    assert direct["robust_accuracy"] < records[0]["robust_accuracy"]
    assert [record["source"] for record in records] == ["standard"] * 3  # the last is their worst case
    assert Image.open("examples.png").height > 500


def test_transfer_matrix_by_hand():
    (record,) = cli_json("transfer", "--ensemble", "acn", "--attack", "fgsm", "--n", 40)
    members, (x, y) = rvbench.load_defense("acn").members, rvbench.data.open_dataset("fashion-mini").test[:40]
    expected = np.zeros((3, 3))
    for row, attacked in enumerate(members):
        (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(attacked(x.requires_grad_()), y), x)
        expected[row] = [
            (m((x + 8 / 255 * gradient.sign()).clamp(0, 1)).argmax(1) == y).double().mean() for m in members
        ]
    np.testing.assert_allclose(record["matrix"], expected)
    assert record["average_transfer_robustness"] == pytest.approx((expected.sum() - expected.trace()) / 6)


def test_the_leaderboard_never_ranks_different_radii_images_or_weak_attacks_together(own):
    flags = own[0]
    for name, more in [
        ("plain", "--eps 8/255"),
        ("other", "--eps 0.031"),
        ("other", "--eps 8/255 --n 40"),
        ("other", "--eps 8/255 --attack fgsm"),
    ]:
        cli_json("run", *flags(name), *more.split())
    rows = [(row["n"], row["eps"], row["rank"]) for row in cli_json("leaderboard")]
    assert rows == [(40, 8 / 255, 1), (80, 0.031, 1), (80, 8 / 255, 1), (80, 8 / 255, None)]
    text = cli("leaderboard").stdout
    assert (text.count("| rank"), text.count("linf 8/255"), text.count("linf 0.031")) == (3, 2, 1)


def test_compare_pairs_by_image_on_shared_attacks_only(own):
    flags = own[0]
    (first,), (second,) = (
        cli_json("run", *flags(name), "--attack", "fgsm", "--eps", 0.01) for name in ("plain", "other")
    )
    cli_json("run", *flags("plain"), "--eps", 0.01)
    (record,) = cli_json("compare", first["defense"], second["defense"])
    assert record["attacks"] == ["fgsm"]
    assert record["difference"] == pytest.approx(first["robust_accuracy"] - second["robust_accuracy"])
    assert record["ci95"][0] < record["difference"] < record["ci95"][1]
    assert "Did you mean" in refusal("compare", first["defense"], second["defense"] + "x")


@pytest.mark.parametrize(
    ("mask", "codes"),
    [
        ("rounding", {"zero_gradients", "black_box_beats_white_box", "unbounded_attack_fails"}),
        ("saturated softmax", {"probabilities", "zero_gradients"}),
        ("NaN gradients", {"non_finite_gradients"}),
        ("reversed gradient", {"accuracy_not_falling", "transfer_beats_white_box"}),
    ],
)
def test_the_audit_finds_masking(own, mask, codes, few_planted):
    *_, worst = cli_json("audit", *own[0]("masked"), "--model-arg", f"mask={mask}", "--eps", 0.04, "--nearest", 0)
    assert {warning["code"] for warning in worst["warnings"]} >= codes


def test_the_audit_finds_what_only_comparing_attacks_shows():
    def outcomes(standing):
        return Outcomes(*[(np.arange(100) < standing).astype(np.uint8)] * 2)

    found = findings_between(
        {"pgd": outcomes(60), "fgsm": outcomes(40), "pgd_long": outcomes(45), "square": outcomes(58)}
    )
    assert [sign.code for sign in found] == ["one_step_beats_many", "more_steps_help"]
    assert "40.0% and pgd 60.0%" in found[0].message


def test_an_adversarially_trained_model_passes_the_audit(few_planted):
    *_, verdict, last = cli("audit", "--defense", "pgd_at", "--eps", 0.1, "--n", 8, "--nearest", 0).stdout.splitlines()
    assert verdict.startswith("No findings") and "plain PGD" in last and "worst case" in last


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("run --defense mae_en", "Did you mean mae_ens"),
        ("run --defense acn --attack autoatack", "Did you mean autoattack"),
        ("run --defense acn --dataset cifar-10", "cifar10"),
        ("run --defense acn --eps 8", "did you mean 8/255"),
        ("run --defense acn --eps -0.1", "negative"),
        ("run --defense acn --norm l3", "Known: l0, l1, l2, linf"),
        ("run --defense acn --profile huge", "Known: gpu, medium, paper, quick, small"),
        ("run --defense acn --set diversity_wieght=1", "Did you mean diversity_weight"),
        ("run --defense acn --attack autoattack --set steps=5", "Unknown setting 'steps'"),
        ("run --defense acn --n 2001", "2000"),
        ("run --defense acn --device quantum", "not available"),
        ("run", "--defense"),
        ("transfer --ensemble standard", "not an ensemble"),
        ("transfer --ensemble ecoc", "not classifiers"),
        ("leaderboard", "no results"),
        ("list defences", "Did you mean defenses"),
    ],
)
def test_mistakes(arguments, says):
    assert says in refusal(*arguments.split())


def test_help_and_reports_do_not_import_torch():
    code = "import sys, rvbench.cli, rvbench.api.compare, rvbench.reports.display; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_users_names_stay_text():
    table = Table("", ["name"], [["=1+1"], ["a|b <i> *c*\n[d](e) _f_"], [r"\input{x}_50% & $"], ["-1.5"]])
    text = csv_of([{"name": name} for (name,) in table.rows])
    assert [row[0] for row in csv.reader(io.StringIO(text))][1::3] == ["'=1+1", "-1.5"]
    assert r"a\|b &lt;i&gt; \*c\* [d\](e) \_f\_" in table.markdown()
    assert r"\textbackslash{}input\{x\}\_50\% \& \$ \\" in tabular(table)


def test_evaluate_repeats_and_leaves_the_random_state_alone():
    linear, x, y = linear_problem()
    state = torch.get_rng_state()
    first, second, other = (rvbench.evaluate(Noisy(linear, 0.05), (x, y), "pgd", 0.02, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first.robust, second.robust) and torch.equal(first.x_adv, second.x_adv)
    assert not torch.equal(first.robust, other.robust)


def test_a_record_holds_what_is_needed_to_trust_it(tmp_path):
    cli_json("run", "--defense", "standard", "--attack", "pgd", "--n", 8)
    (file,) = (tmp_path / "results/runs").iterdir()
    record = json.loads(file.read_text())["record"]
    assert record["outcomes"]["robust"]["score"].count("1") == 8 * record["robust_accuracy"]
    assert record["provenance"]["attack_settings"]["steps"] == 20
    assert record["provenance"]["versions"]["torch"] == torch.__version__.partition("+")[0]
    assert {"weights_sha256", "data_sha256", "hardware", "defense_settings"} <= set(record["provenance"])


@pytest.mark.parametrize(
    "command", [("run", "--defense", "acn"), ("transfer", "--ensemble", "acn"), ("detect", "--detector", "odds")]
)
def test_an_attack_that_lacks_the_norm_is_refused_before_any_training(command, monkeypatch, tmp_path):
    monkeypatch.setattr("rvbench.attacks.fgsm.FGSM.norms", ("linf",))
    said = refusal(*command, "--attack", "fgsm", "--norm", "l2", "--set", "epochs=1")
    assert "fgsm works in linf, but the threat is l2" in said and not (tmp_path / "cache").exists()


@pytest.mark.parametrize("command", ["run", "audit", "transfer", "detect", "distances", "certify", "corruptions"])
def test_every_measuring_command_takes_workers(command):
    assert "--workers" in cli(command, "--help").stdout
