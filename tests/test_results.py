"""The committed tables are what the committed records render to, and they show what each method is for."""

import pytest

from helpers import ROOT, cli, cli_json
from rvbench import load_defense
from rvbench.core.fingerprint import tensor_digest
from rvbench.defenses import defenses
from rvbench.defenses.detectors import detectors
from rvbench.evaluation.subject import tensors_of
from rvbench.records.store import Store

RESULTS = ROOT / "results"
BOARD = RESULTS / "quick"


def test_the_leaderboard_is_rendered_from_its_records():
    assert cli("leaderboard", "--results", BOARD).stdout == (BOARD / "leaderboard.md").read_text()


@pytest.mark.parametrize("eps", ["8/255", "0.1"])
def test_every_defense_faced_every_attack(eps):
    rows = cli_json("leaderboard", "--results", BOARD, "--eps", eps)
    assert sorted(row["defense"] for row in rows) == defenses.names()
    assert all(list(row["attacks"]) == ["cascade", "fgsm", "pgd"] for row in rows)


def test_cascade_is_never_weaker_than_pgd():
    rows = cli_json("leaderboard", "--results", BOARD)
    assert len(rows) == 2 * len(defenses.names())
    assert [row["defense"] for row in rows if row["attacks"]["cascade"] > row["attacks"]["pgd"]] == []


def test_the_records_are_of_the_shipped_weights():
    recorded = {(run["defense"], run["provenance"]["weights_sha256"]) for run in Store(BOARD).all("runs")}
    assert recorded == {(name, tensor_digest(tensors_of(load_defense(name)))) for name in defenses.names()}


def test_adversarial_training_beats_standard_by_20_points():
    robust = {
        row["defense"]: row["robust_accuracy"] for row in cli_json("leaderboard", "--results", BOARD, "--eps", 0.1)
    }
    for name in ("pgd_at", "trades", "fat", "sub_at", "las_awp", "eat", "acn_advt", "vanilla_advt"):
        assert robust[name] >= robust["standard"] + 0.2


def test_dverge_and_trs_transfer_less_than_vanilla():
    records = {r["ensemble"]: r for r in Store(BOARD).all("transfers") if (r["attack"], r["eps"]) == ("pgd", 0.1)}
    assert min(records[name]["ci95"][0] for name in ("dverge", "trs")) > records["vanilla"]["ci95"][1]


def test_detectors_notice_an_unaware_attack():
    records = [record for record in Store(RESULTS / "detectors").all("detections") if not record["aware"]]
    assert {record["detector"] for record in records} == set(detectors.names())
    assert all(record["auroc_ci95"][0] > 0.6 for record in records)
