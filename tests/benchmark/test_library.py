"""What a Python caller meets: signatures, keywords, messages, typed records and pandas."""

import csv
import inspect
import io
import math
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints, is_typeddict

import pytest

import rvbench
from helpers import ROOT, cli, cli_json, linear_problem, refusal
from rvbench.api.messages import with_keywords
from rvbench.cli import main
from rvbench.records import schema
from rvbench.records.store import Store

STORE = ROOT / "tests/formats/v1/store"
ONLY_IN_THE_SHELL = {"cite", "as_json", "table_format", "fail_under", "config", "results"}


@pytest.mark.parametrize("name", main.commands)
def test_help_shows_a_keyword_for_every_flag(name):
    signature = inspect.signature(getattr(rvbench, "entries" if name == "list" else name))
    flags = {option.name for option in main.commands[name].params}
    flags -= {"eps"} if name == "distances" else set()  # its result has `accuracy_at` for that
    assert flags - ONLY_IN_THE_SHELL <= set(signature.parameters)
    assert all(each.kind is not each.VAR_KEYWORD for each in signature.parameters.values())
    assert signature.return_annotation not in (Any, signature.empty)


def test_a_signature_has_the_defaults_of_its_own_command():
    defaults = [inspect.signature(each).parameters["attack"].default for each in (rvbench.run, rvbench.detect)]
    assert defaults == ["cascade", "pgd"]
    assert list(inspect.signature(rvbench.evaluate).parameters)[:4] == ["model", "data", "attack", "eps"]


@pytest.mark.parametrize(
    ("call", "near"),
    [
        (lambda: rvbench.run("standard", datset="x"), "dataset"),
        (lambda: rvbench.evaluate(None, None, batchsize=2), "batch_size"),
        (lambda: rvbench.leaderboard(STORE, nrom="l2"), "norm"),
    ],
)
def test_a_misspelt_keyword_gets_its_near_match(call, near):
    with pytest.raises(TypeError, match=f"Did you mean {near}"):
        call()


def test_a_message_names_the_flag_in_the_shell_and_the_keyword_in_python():
    assert "--batch-size must be at least 1" in refusal("run", "--defense", "standard", "--batch-size", 0)
    with pytest.raises(rvbench.UserError, match=r"^`batch_size` must be at least 1"):
        rvbench.run("standard", batch_size=0)
    model, x, y = linear_problem()
    (warning,) = rvbench.evaluate(model, (x, (y + 1) % 10), "fgsm", 0, classes=list("abcdefghij")).warnings
    assert "`mean`" in warning.message and "--" not in warning.message


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("Give --defense NAME (see `rvbench list --json`).", "Give defense=NAME (see `rvbench list --json`)."),
        ("Add --resize 224, or --resize 256:224.", 'Add resize=224, or resize="256:224".'),
        ("Use --device cpu or cuda.", 'Use device="cpu" or cuda.'),
        ("Add --model-arg width=VALUE.", 'Add model_args={"width": VALUE}.'),
        ("a: Leave out --no-train.\nb: Raise --n.", "a: Leave out `no_train`.\nb: Raise `n`."),
        ("Give --model FILE.py:NAME.", 'Give model="FILE.py:NAME".'),
        ("The model's file a--b and '--odd' need --no-train.", "The model's file a--b and '--odd' need `no_train`."),
    ],
)
def test_flags_become_keywords(written, read):
    assert with_keywords(written) == read


def fits(value, kind):
    if is_typeddict(kind):
        hints = get_type_hints(kind)
        return kind.__required_keys__ <= value.keys() <= hints.keys() and all(fits(value[k], hints[k]) for k in value)
    if get_origin(kind) is UnionType:
        return any(fits(value, each) for each in get_args(kind))
    if get_origin(kind) in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, get_origin(kind)) and all(fits(item, get_args(kind)[-1]) for item in items)
    return kind is Any or isinstance(value, kind)


def test_records_have_exactly_the_fields_of_their_schema(tmp_path):
    small = {"n": 4, "results": tmp_path}
    made = {
        schema.RunRecord: rvbench.run("standard,pgd_at", "fgsm,pgd", **small),
        schema.PlannedJob: rvbench.run("standard", "fgsm", settings={"epochs": 1}, dry_run=True, **small),
        schema.TransferRecord: rvbench.transfer("vanilla", "fgsm", **small),
        schema.DetectionRecord: rvbench.detect("mae_det", "fgsm", 0, **small),
        schema.TrainingRecord: rvbench.train("standard"),
        schema.LeaderboardRow: rvbench.leaderboard(tmp_path),
        schema.Comparison: rvbench.compare("standard", "pgd_at", tmp_path),
        schema.PaperReport: rvbench.reproduce("mae", table="1", profile="quick", results=tmp_path),
        schema.RegistryEntry: rvbench.entries(),
    }
    made[schema.StoredRun] = [*Store(tmp_path).all("runs"), *Store(STORE).all("runs")]
    assert [kind for kind, records in made.items() if not records or not fits(records, list[kind])] == []
    assert not fits(made[schema.TransferRecord][0], schema.RunRecord)


def test_records_as_a_frame():
    records = rvbench.run("standard", "fgsm,pgd", "2/255,8/255", n=16, settings={"steps": 2})
    frame = rvbench.to_frame(records)
    assert frame["ci95_high"].tolist() == [record["ci95"][1] for record in records]
    pivot = frame.pivot(index=["attack", "attack_changes"], columns="eps", values="robust_accuracy")
    assert pivot.loc[("pgd", "steps=2"), 8 / 255] == records[4]["robust_accuracy"]
    undefined = rvbench.to_frame([{"auroc": None, "auroc_ci95": None}])
    assert list(undefined) == ["auroc", "auroc_ci95_low", "auroc_ci95_high"] and all(map(math.isnan, undefined.loc[0]))


def test_a_store_as_a_frame(tmp_path):
    runs = rvbench.load_results(STORE)
    assert runs["robust_accuracy"].tolist() == [run["robust_accuracy"] for run in Store(STORE).all("runs")]
    assert {"model", "images"} <= set(runs) and "outcomes" not in runs
    assert len(rvbench.load_results(STORE, "detections")) == 2
    with pytest.raises(rvbench.UserError, match="There are no runs"):
        rvbench.load_results(tmp_path)


@pytest.mark.parametrize(
    "command", [["run", "--defense", "standard", "--attack", "fgsm", "--n", 16], ["leaderboard", "--results", STORE]]
)
def test_a_csv_has_the_columns_of_the_frame_and_the_numbers_of_the_json(command):
    text, records = cli(*command, "--format", "csv").stdout, cli_json(*command)
    assert set(text.partition("\n")[0].split(",")) == {*rvbench.to_frame(records), "warning_messages"}
    for row, record in zip(csv.DictReader(io.StringIO(text)), records, strict=True):
        assert float(row["robust_accuracy"]) == record["robust_accuracy"]
        assert [float(row["clean_ci95_low"]), float(row["clean_ci95_high"])] == record["clean_ci95"]
