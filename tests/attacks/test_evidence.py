"""The script behind docs/evidence.md."""

import json
import runpy

import numpy as np
import pytest

from helpers import ROOT, linear_problem


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/speed")
    return runpy.run_path(ROOT / "tests/speed/evidence.py")


def test_the_page_is_rendered_from_its_records(script):
    assert script["render"](script["RECORDS"]) == script["PAGE"].read_text()


def test_one_command_adds_a_model_and_goes_on_where_it_stopped(script, tmp_path, capsys):
    model, x, y = linear_problem(n=12)
    np.savez(tmp_path / "images.npz", x=x.numpy(), y=y.numpy())
    flags = f"--model helpers:Linear --dataset {tmp_path}/images.npz --records {tmp_path} --page {tmp_path}/page.md"

    def add(*more):
        script["main"]([*flags.split(), "--device", "cpu", "--eps", "0.2", *more])
        return capsys.readouterr().out.count(" left, ")

    assert not model.exactly_robust(x, y, 0.2).any()  # AutoAttack takes seconds for an image that resists
    assert (add("--runs", "cascade"), add("--runs", "cascade,autoattack"), add("--runs", "cascade")) == (3, 1, 0)
    assert "| `Linear` | Linf 0.2 | 12 | 12 | 0 | 0, 0, 0 | 0 | 0 |  |" in (tmp_path / "page.md").read_text()

    file = tmp_path / "Linear-linf-0.2.json"
    record = json.loads(file.read_text())
    record["runs"]["cascade/0"]["robust"], record["runs"]["autoattack/0"]["robust"] = "111" + "0" * 9, "0011" + "0" * 8
    file.write_text(json.dumps(record))
    assert "| 12 | 12 | 2 | 3, 0, 0 | 2 | 1 |" in script["render"](tmp_path)
    with pytest.raises(SystemExit, match="another n"):
        add("--n", "6")


def test_a_defense_of_rvbench_is_not_counted_as_a_published_model(script, tmp_path):
    flags = f"--defense standard --profile quick --dataset fashion-mini --records {tmp_path} --page {tmp_path}/page.md"
    script["main"]([*flags.split(), "--device", "cpu", "--eps", "0.3", "--n", "4", "--runs", "cascade,autoattack"])
    page = (tmp_path / "page.md").read_text()
    assert "on 0 classifiers" in page and "| `standard, quick` | Linf 0.3 | 4 |" in page
    assert "| Trained by rvbench | `cascade` | 1 | 0 | 0 |" in page and "All published" not in page
