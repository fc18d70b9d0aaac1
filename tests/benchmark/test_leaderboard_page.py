import html
import json
import os
import re
import shlex
import shutil
import subprocess

import pytest
from paper_stores import fill, first_right, stored_run

from helpers import cli, cli_json
from rvbench.data import datasets
from rvbench.records.store import Store
from rvbench.reports.row_commands import NAMED_DATASETS

ODD_NAME = "<img src=x onerror=\"document.title='ran'\"></script>{{ 7*7 }}"

PROBE = """<script>
const board = document.querySelector(".board"), seen = {};
const names = () => [...board.querySelectorAll(".name")].map(cell => cell.textContent);
const choose = (id, value) => {
  Object.assign(document.getElementById(id), {value}).dispatchEvent(new Event("change"));
  return [...document.querySelectorAll(".board")].filter(each => each.offsetHeight).length;
};
seen.ranked = names();
for (const order of ["down", "up"]) { board.querySelectorAll("th button")[3].click(); seen[order] = names(); }
seen.boards = [choose("dataset", ""), choose("dataset", "cifar10"), choose("threat", "linf 0.1")];
seen.page = [document.title, document.images.length, board.querySelectorAll("circle").length];
document.body.textContent = JSON.stringify(seen);
</script>"""


def page(tmp_path):
    assert cli("leaderboard", "--html", "site").exit_code == 0
    return (tmp_path / "site" / "index.html").read_text(encoding="utf-8")


def commands(tmp_path):
    return [shlex.split(html.unescape(text)) for text in re.findall("<code>(.*?)</code>", page(tmp_path))]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_sorts_and_filters_in_a_browser_and_names_stay_text(tmp_path):
    store = Store(tmp_path / "results")
    for name, robust, clean in (("fat", 5, 9), ("trades", 40, 80), (ODD_NAME, 20, 100)):
        stored_run(store, name, "cascade", 8 / 255, first_right(robust), first_right(clean))
    stored_run(store, "acn", "pgd", 0.1, first_right(5), dataset="fashion-mnist")
    (tmp_path / "probed.html").write_text(page(tmp_path).replace("</body>", PROBE + "</body>"), encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    browser = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "probed.html").as_uri(),
    ]
    dom = subprocess.run(browser, capture_output=True, text=True, check=True, timeout=120).stdout
    assert json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1])) == {
        "ranked": ["trades", ODD_NAME, "fat"],
        "down": [ODD_NAME, "trades", "fat"],
        "up": ["fat", "trades", ODD_NAME],
        "boards": [2, 1, 0],
        "page": ["rvbench leaderboard", 0, 3],
    }


def test_a_rows_command_gives_its_record_again(tmp_path):
    cli_json("run", "--defense", "standard", "--attack", "pgd", "--set", "steps=2", "--eps", "1/255,0.02", "--n", 8)
    words = commands(tmp_path)[1]
    assert words[:2] == ["rvbench", "run"]
    assert [(record["eps"], record["cached"]) for record in cli_json(*words[1:])] == [(1 / 255, True), (0.02, True)]


def test_commands_are_quoted_and_guess_no_paths(tmp_path):
    store, awkward = Store(tmp_path / "results"), "a b'; $(c)"
    stored_run(store, awkward, "cascade", 0.1, first_right(9), defense_changes={"arch": awkward})
    stored_run(store, "net:build", "cascade", 0.1, first_right(5), own=True, dataset="mine")
    stored_run(store, "fat", "pgd_long", 0.1, first_right(1), dataset="tiny-imagenet")
    first, second, third, _ = commands(tmp_path)
    assert third[:4] == ["rvbench", "audit", "--defense", "fat"] and "--attack" not in third
    assert first[2:8] == ["--defense", awkward, "--attack", "cascade", "--set", f"{awkward}.arch={awkward}"]
    assert second[2:4] == ["--model", "MODEL"] and "DATASET" in second
    assert list(NAMED_DATASETS) == datasets.names()


def test_a_papers_rows_come_with_its_command_and_claims(tmp_path):
    fill(Store(tmp_path / "results"), "acn", "Table 3", lambda job: first_right(60 if job.defense == "acn" else 20))
    assert shlex.join(commands(tmp_path)[0]) == "rvbench reproduce acn --table 3 --profile small --n 100"
    assert "holds: 40.0" in page(tmp_path) and "neither confirms nor refutes" in page(tmp_path)
    assert not re.search(r"https?:|\b(src|href)=", page(tmp_path))
