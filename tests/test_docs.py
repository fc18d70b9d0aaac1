import re

import pytest

import rvbench
from helpers import ROOT
from rvbench.defenses import defenses

PAGES = [page for folder in ("", "results", "docs") for page in sorted((ROOT / folder).glob("*.md"))]


def test_the_extension_guide_runs():
    blocks, names = (
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S),
        {"__name__": __name__},
    )
    for block in blocks:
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


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_to_a_heading_in_it(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []
