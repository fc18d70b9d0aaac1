import re

import pytest

import rvbench
from helpers import ROOT
from rvbench.attacks import attacks
from rvbench.defenses import defenses

PAGES = [ROOT / "README.md", ROOT / "results/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_extension_guide_runs(monkeypatch):
    for registry in (attacks, defenses):
        monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    blocks, names = (
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S),
        {"__name__": __name__},
    )
    for block in blocks:
        assert block.count("\n") < 30
        exec(compile(block, "extending.md", "exec"), names)
    clean, robust = names["record"]["clean_accuracy"], names["record"]["robust_accuracy"]
    assert clean > 0.5 and robust < clean
    mixed, built_in = (kind.create("quick", "fashion") for kind in (names["MixedTraining"], defenses["pgd_at"]))
    assert mixed.settings() == built_in.settings() | {"clean_share": 0.5}
    rvbench.train("mixed_training", settings={"epochs": 1, "train_size": 64, "validation_size": 8})


def test_every_method_has_a_row():
    first_cells = "".join(re.findall(r"^\| ([^|]*)", (ROOT / "docs/methods.md").read_text(), re.M))
    assert [
        e["name"] for e in rvbench.entries() if e["kind"] != "datasets" and f"`{e['name']}`" not in first_cells
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
