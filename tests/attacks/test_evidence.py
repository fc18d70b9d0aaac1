"""The script behind docs/evidence.md."""

import json

import numpy as np
import pytest
from evidence import main

from helpers import linear_problem
from page_parts.evidence import cases, summary


def cells(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def test_one_command_adds_a_model_and_goes_on_where_it_stopped(tmp_path, capsys):
    model, x, y = linear_problem(n=12)
    np.savez(tmp_path / "images.npz", x=x.numpy(), y=y.numpy())
    flags = f"--model helpers:Linear --dataset {tmp_path}/images.npz --records {tmp_path} --device cpu --eps 0.2"

    def add(*more):
        main([*flags.split(), *more])
        return capsys.readouterr().out.count(" left, ")

    assert not model.exactly_robust(x, y, 0.2).any()  # AutoAttack takes seconds for an image that resists
    assert (add("--runs", "cascade"), add("--runs", "cascade", "autoattack"), add("--runs", "cascade")) == (3, 1, 0)
    assert cells(cases(tmp_path))[0][:6] == ["`Linear`", "Linf 0.2", "12", "0", "0, 0, 0", "0"]

    file = tmp_path / "Linear-linf-0.2.json"
    record = json.loads(file.read_text())
    record["runs"]["cascade/0"]["robust"], record["runs"]["autoattack/0"]["robust"] = "111" + "0" * 9, "0011" + "0" * 8
    record["runs"]["autoattack/0"]["date"] = "another day"
    file.write_text(json.dumps(record))
    (row,) = cells(cases(tmp_path))
    assert row[3:6] == ["2", "3, 0, 0", "2"] and row[-2] and not row[-1]
    with pytest.raises(SystemExit, match="another n"):
        add("--n", "6")


def test_a_defense_of_rvbench_is_not_counted_as_an_untouched_model(tmp_path):
    flags = f"--defense standard --profile quick --dataset fashion-mini --records {tmp_path} --device cpu"
    main([*flags.split(), "--eps", "0.3", "--n", "4", "--seeds", "1"])
    assert [row[:5] for row in cells(summary(tmp_path))] == [["All", "AutoAttack", "1", "0", "0"]]
