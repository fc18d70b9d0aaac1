from pathlib import Path

import numpy as np
import pytest

from helpers import cli_json, linear_problem, refusal

GRID = """
model = "helpers:Linear"
dataset = "set.npz"
attack = ["fgsm", "pgd"]
eps = ["2/255", 0.02]
batch_size = 16
no-train = true
mean = [0]
std = [1]

[model-arg]
classes = 2
shape = [1, 6, 6]

[set]
pgd.steps = 7
random_start = false
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_describes_a_whole_grid_and_flags_override_it(encoding, newline):
    model, x, y = linear_problem(2)
    np.savez("set.npz", x=x.numpy(), y=y.numpy())
    Path("grid.toml").write_text(GRID, encoding, newline=newline)
    records = cli_json("run", "--config", "grid.toml")
    assert [(record["attack"], record["eps"], record["robust_accuracy"]) for record in records] == [
        (attack, eps, model.exactly_robust(x, y, eps).double().mean())
        for eps in (2 / 255, 0.02)
        for attack in ("fgsm", "pgd", "worst_case")
    ]
    assert records[1]["attack_changes"] == {"steps": 7, "random_start": False}
    assert {record["eps"] for record in cli_json("run", "--eps", "0.01", "--config", "grid.toml")} == {0.01}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"atack = 'pgd'", "Did you mean attack"),
        (b"eps = 8/255", "need quotes"),
        (b"attack = []", "is empty"),
        (b"n = true", "takes a value"),
        (b"no-train = 'no'", "true or false"),
        (b"dataset = ['a', 'b']", "one value"),
        (b"[attack]\nname = 'pgd'", "is a table"),
        (b"batch-size = 1\nbatch_size = 2", "twice"),
        ("n = 1".encode("utf-16"), "UTF-8"),
        (None, "Cannot read"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(text, message):
    if text:
        Path("grid.toml").write_bytes(text)
    refused = refusal("run", "--config", "grid.toml")
    assert message in refused and "grid.toml" in refused
