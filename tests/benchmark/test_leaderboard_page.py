import html
import re
import shlex
import shutil
from itertools import combinations

import numpy as np
import pytest
from browser import chromium
from paper_stores import fill, first_right, stored_run

from helpers import ROOT, cli, cli_json
from rvbench.attacks import attacks
from rvbench.data import datasets
from rvbench.defenses import defenses
from rvbench.records.store import Store
from rvbench.reports.leaderboard_page import read_glossary, write_page
from rvbench.reports.page.commands import NAMED_DATASETS

ODD_NAME = "<img src=x onerror=\"document.title='ran'\"></script>{{ 7*7 }}&row=#'" + "long" * 30

NAMES = ".line .name"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    with chromium(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture(scope="module")
def committed(tmp_path_factory):
    """The address of the page for the committed results."""
    site = tmp_path_factory.mktemp("site")
    assert cli("leaderboard", "--results", ROOT / "results", "--html", site).exit_code == 0
    return (site / "index.html").as_uri()


def written(tmp_path):
    assert cli("leaderboard", "--html", "site").exit_code == 0
    return tmp_path / "site" / "index.html"


def texts(page, pattern):
    found = re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL)
    return [" ".join(html.unescape(re.sub("<.*?>", "", text)).split()) for text in found]


def commands(page):
    return [shlex.split(text) for text in texts(page, '<code class="command">(.*?)</code>')]


def overlap(a, b):
    return a["left"] < b["right"] and b["left"] < a["right"] and a["top"] < b["bottom"] and b["top"] < a["bottom"]


def fits(tab, width):
    return tab.value("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("width", [390, 1100, 1280])
def test_the_first_screen_has_the_main_ranking_and_details_open_in_view(tab, committed, width):
    tab.open(committed, width)
    assert tab.each(".board h2") == ["CIFAR-10 at Linf 8/255, medium-sized models 512 images"]
    assert sorted(tab.each(NAMES)) == ["fat", "las_awp", "mae_ens", "pgd_at", "sub_at", "trades"]
    assert (tab.each(NAMES)[0], tab.each(".line .rank")) == ("pgd_at", list("123456"))
    assert "5.4M to 11.1M parameters, against 54.0M to 85.6M" in tab.each(".scale")[0]
    assert all(tab.boxes(part)[0]["bottom"] < 800 for part in ("header", ".scale", ".finding", ".worst"))
    tab.click(NAMES, tab.each(NAMES).index("fat"))
    assert "40.7% under autoattack" in tab.each(".published")[0]
    assert tab.boxes(".details .command")[0]["width"] > 0.65 * width and fits(tab, width)


def test_a_dataset_opens_on_its_best_models_and_a_row_tells_how_its_model_was_made(tab, committed):
    tab.open(committed)
    choices = tab.each("#board", "[...each.options].map(option => option.text)")[0]
    scales = [choice.partition(", ")[2] for choice in choices if "8/255" in choice]
    assert scales == ["medium-sized models", "full-size models", "small models"]
    tab.click(NAMES, tab.each(NAMES).index("mae_ens"))
    assert sorted(int(re.search(r"\d+", text)[0]) for text in tab.each(".other-images")) == [64, 256]
    details = tab.each(".row:has([aria-expanded=true])")[0]
    assert "pretrained on ImageNet" in details and "10 adapt epochs" in details and "attacks took" in details
    assert re.findall(r"([\d.,]+M?) parameters", details) == ["11.1M", "11,123,696"]
    tab.choose("#dataset", "CIFAR-100")
    assert "medium-sized" in tab.each(".board h2")[0]
    tab.open(committed + "#dataset=fashion-mnist&threat=linf+0.1&profile=medium")
    tab.click(NAMES)
    assert "trained on 5,000 images" in tab.each(".line")[0]
    assert re.search(r"fgsm_log_odds\s+It takes", tab.each(".attacks")[0])
    assert not tab.value("[...document.querySelectorAll('.row')].some(row => row.dataset.name.includes('@'))")


def test_each_paper_opens_with_its_conclusion_and_gives_each_claim_once(tab, committed):
    tab.open(committed, 390)
    claims = tab.each(".claim")
    assert len(claims) == len(set(claims)) > 10 and fits(tab, 390)
    assert [len(re.findall(r"\.(?: |$)", text)) for text in tab.each(".conclusion")] == [2, 2]
    assert "w/o" not in tab.each("#claims")[0]
    tab.click("summary", 1)
    assert len(tab.each(".claim")) > len(claims)


@pytest.mark.parametrize(("link", "heading"), [("nav a", "The papers' claims"), (".elsewhere a", "full-size models")])
def test_a_link_within_the_page_moves_the_focus_and_back_returns(tab, committed, link, heading):
    def focused():
        return tab.value("[document.activeElement.innerText, document.activeElement.getBoundingClientRect().top]")

    changed = "window.changed = new Promise(done => addEventListener('hashchange', () => done())); 0"
    tab.open(committed)
    for go, expected in ((lambda: tab.click(link), heading), (lambda: tab.value("history.back()"), "medium-sized")):
        tab.value(changed)
        go()
        tab.value("changed")
        text, top = focused()
        assert expected in text and 0 <= round(top) < 400


def test_a_model_on_other_images_has_no_rank_and_a_namesake_says_how_it_differs(tab, tmp_path):
    store, changes = Store(tmp_path / "results"), {"train_eps": 0.5 / 255}
    for model in ("one", "another"):
        stored_run(store, "fat", "cascade", 0.1, first_right(9), model=model, defense_changes=changes)
    stored_run(store, "trades", "cascade", 0.1, first_right(40, 50))
    tab.open(written(tmp_path).as_uri())
    assert tab.each(".line .rank") == ["1", "1", "none"] and "Other weights" in tab.each(".line")[0]
    for index in (0, 2):
        tab.click(NAMES, index)
    assert tab.each(".no-rank") == ["It was measured on other test images than the 100 images of this ranking."]
    assert tab.each(".setting code") == ["train_eps=0.5/255"] and "fat.train_eps=0.5/255" in tab.each(".command")[0]


def test_every_choice_of_filters_shows_a_ranking(tab, committed):
    tab.open(committed + "#all=1")
    seen = set()
    for dataset in tab.each("#dataset", "[...each.options].map(option => option.text)")[0]:
        tab.choose("#dataset", dataset)
        for threat in tab.each("#board", "[...each.options].map(option => option.text)")[0]:
            tab.choose("#board", threat)
            assert tab.each(".board h2")[0].startswith(f"{dataset} at {threat} ") and tab.each(NAMES)
            seen.add((dataset, threat))
    assert len(seen) == tab.value("document.querySelectorAll('.board').length") > 10


def test_a_view_survives_a_reload_and_can_be_linked(tab, tmp_path):
    store = Store(tmp_path / "results")
    for name in ("fat", "trades", "acn"):
        stored_run(store, name, "cascade", 8 / 255, first_right(9))
    for name, robust, clean, changes in (("fat", 40, 80, {}), ("acn", 5, 60, {}), ("acn", 50, 70, {"lr": 1})):
        fields = {"dataset": "mine & #1", "model": [name, changes], "defense_changes": changes}
        stored_run(store, name, "cascade", 0.1, first_right(robust), first_right(clean), **fields)
    page = written(tmp_path).as_uri()
    tab.open(page)
    tab.choose("#dataset", "mine & #1")
    assert (tab.each(NAMES), tab.each(".line .rank")) == (["fat", "acn"], ["1", "2"])
    assert tab.each(".finding")[0].endswith("A hidden row scores higher, with 50.0%.")
    for control in ("#all", "[data-sort=clean]", "[data-sort=clean]", NAMES, "nav a"):
        tab.click(control)

    def view():
        return tab.each(NAMES), tab.each(".line .rank"), tab.each(".details", "each.parentElement.dataset.name")

    expected, link = (["acn", "acn (lr=1)", "fat"], ["3", "1", "2"], ["acn"]), tab.each("#link", "each.href")[0]
    assert view() == expected
    tab.reload()
    assert view() == expected
    tab.open(link)
    assert view() == expected and tab.each("#all", "each.checked") == [True] and not tab.each("#missing")
    tab.open(page + "#dataset=gone&sort=constructor&order=%")
    assert tab.each("#missing") and len(tab.each(NAMES)) == 3


@pytest.mark.parametrize(("width", "view"), [(390, ""), (390, "#all=1"), (1280, "#all=1")])
def test_each_point_of_the_plot_has_its_own_name(tab, committed, width, view):
    tab.open(committed + view, width)
    names, frame = tab.each(NAMES), tab.boxes("#plot svg")[0]
    labels = tab.each(".point text", "each.textContent")
    shown = labels if width > 600 else [tab.each("#key li")[int(label) - 1] for label in labels]
    patterns = [re.escape(label).replace("…", ".+") for label in shown]  # a long name loses its middle
    assert [[name for name in names if re.fullmatch(each, name)] for each in patterns] == [[name] for name in names]
    assert not any(overlap(*pair) for pair in combinations(tab.boxes(".point text"), 2))
    points = tab.boxes(".point circle")
    for axis, side in (("x", "width"), ("y", "height")):
        assert np.ptp([point[axis] for point in points]) > frame[side] / 2
    for index, name in enumerate(names):
        tab.hover(".point circle", index)
        named = [line.partition(": worst case")[0] for line in tab.each("#readout")[0].splitlines()]
        assert name in named
        assert all(points[names.index(other)] == pytest.approx(points[index], abs=1) for other in named)


def test_a_rows_command_gives_that_row_again(tab, tmp_path):
    def row(*flags):
        (found,) = cli_json("leaderboard", "--eps", 0.02, *flags)
        return {name: value for name, value in found.items() if name != "seconds"}

    flags = ["--defense", "standard", "--n", 8, "--seed", 3]
    cli_json("run", *flags, "--attack", "pgd", "--set", "steps=2", "--eps", "1/255,0.02")
    cli_json("run", *flags, "--attack", "fgsm", "--eps", 0.02)
    tab.open(written(tmp_path).as_uri())
    tab.choose("#board", "Linf 0.02, tiny models")
    tab.click(NAMES)
    tab.value("navigator.clipboard.writeText = async text => window.copied = text")
    for _ in tab.each(".command"):
        tab.press("Tab")
        tab.press("Enter")
        program, *words = shlex.split(tab.value("copied"))
        assert program == "rvbench"
        cli_json(*words, "--results", "again")
    assert row("--results", "again") == row()


def test_a_users_own_models_stay_text_and_are_not_called_small(tab, tmp_path):
    store, warning = Store(tmp_path / "results"), {"code": "some_new_code", "message": ODD_NAME}
    fields = {"own": True, "dataset": ODD_NAME, "profile": "quick", "norm": "l7"}
    stored_run(store, ODD_NAME, "cascade", 0.1, first_right(40), warnings=[warning], **fields)
    stored_run(store, "fat", ODD_NAME, 0.1, first_right(50), source=ODD_NAME, attack_changes={ODD_NAME: 1}, **fields)
    tab.open(written(tmp_path).as_uri(), 390)
    tab.click(NAMES, 1)
    tab.click(".tag.warning")
    tab.reload()
    assert tab.each(NAMES) == [ODD_NAME, "fat"] and len(tab.each(".point text")) == 2
    assert tab.each(".notice.warning") == [f"Some new code (some_new_code). {ODD_NAME}"]
    assert tab.value("[document.title, document.images.length]") == ["rvbench leaderboard", 0] and fits(tab, 390)
    assert not re.search(r"small model|publish|shipped|built-in|claim|Fast adv", tab.each("body")[0], re.IGNORECASE)


def test_the_page_of_an_empty_store_says_how_to_fill_it(tab, tmp_path):
    write_page([], Store(tmp_path / "results"), tmp_path / "index.html")
    tab.open((tmp_path / "index.html").as_uri(), 390)
    assert tab.each("h2") == ["There is nothing to rank yet"] and not tab.each("select, table") and fits(tab, 390)
    assert cli_json(*shlex.split(tab.each(".command")[0])[1:], "--n", 2, "--attack", "fgsm")


def test_closeness_is_judged_image_by_image_and_a_long_table_comes_in_parts(tab, tmp_path, monkeypatch):
    monkeypatch.setattr("rvbench.reports.leaderboard_page.ROWS_AT_ONCE", 2)
    store = Store(tmp_path / "results")
    # The intervals of all three overlap. Only the last loses images without winning any.
    for name, right in (("a", first_right(60)), ("b", first_right(55)[::-1]), ("c", first_right(50))):
        stored_run(store, name, "cascade", 0.1, right)
    tab.open(written(tmp_path).as_uri())
    assert tab.each(NAMES) == ["a", "b"]
    tab.click(".more button")
    assert tab.each(".finding") == [
        "a leads with 60.0%. There is no clear winner: on 100 images, b is not clearly behind."
    ]
    assert tab.each(".close") == [f"not clearly behind rank\N{NO-BREAK SPACE}{rank}" for rank in (1, 2)]


def test_the_reason_for_no_rank_agrees_with_the_rows_attacks(tmp_path):
    store = Store(tmp_path / "results")
    stored_run(store, "a", "autoattack", 0.1, first_right(3), attack_changes={"steps": 1, "averaged": False})
    stored_run(store, "b", "cascade", 0.1, first_right(2), source="fat")
    stored_run(store, "c", "pgd", 0.1, first_right(1))
    stored_run(store, "d", "autoattack", 0.1, first_right(4), attack_changes={"averaged": False})  # it is deterministic
    changed, transferred, weak = texts(written(tmp_path), '<p class="no-rank">(.*?)</p>')
    assert "autoattack ran with a change to steps, which" in changed and "cascade was aimed at fat" in transferred
    assert ["only other attacks" in text for text in (changed, transferred, weak)] == [False, False, True]


def test_a_variant_is_hidden_only_beside_its_defense_and_may_be_large(tmp_path):
    store = Store(tmp_path / "results")
    stored_run(store, "fat", "cascade", 0.1, first_right(9), defense_changes={"arch": "vit_base"})
    assert not texts(written(tmp_path), 'class="row if-all|class="notice scale')
    stored_run(store, "fat", "cascade", 0.1, first_right(5), model="plain")
    page = written(tmp_path)
    assert texts(page, 'class="row if-all".*?data-name="(.*?)"') == ["fat (arch=vit_base)"]
    assert texts(page, 'class="notice scale">(.*?)</p>')[0].startswith("The rows marked")


def test_detectors_helper_runs_wait_until_asked_for_and_their_commands_keep_their_settings(tab, committed):
    tab.open(committed + "#dataset=cifar10&threat=linf+4/255")
    assert "standard" not in tab.each(NAMES) and "2/255" not in tab.each("#board")[0]
    tab.click("#all")
    tab.click(NAMES, tab.each(NAMES).index("standard"))
    detects = [text for text in tab.each(".details .command") if text.startswith("rvbench detect")]
    assert detects and all(re.search(r"--attack (\w+) --set \1\.", text) for text in detects)
    assert any("--detector mae_det --set mae_det.map_input=" in text for text in detects)


def test_commands_are_quoted_and_guess_no_paths(tmp_path):
    store, awkward = Store(tmp_path / "results"), "a b'; $(c)"
    stored_run(store, awkward, "cascade", 0.1, first_right(9), defense_changes={"arch": awkward})
    stored_run(store, "net:build", "cascade", 0.1, first_right(5), own=True, dataset="mine")
    stored_run(store, "fat", "pgd_long", 0.1, first_right(1), dataset="tiny-imagenet")
    first, second, third = commands(written(tmp_path))
    assert third[:4] == ["rvbench", "audit", "--defense", "fat"] and "--attack" not in third
    assert first[2:8] == ["--defense", awkward, "--attack", "cascade", "--set", f"{awkward}.arch={awkward}"]
    assert second[2:4] == ["--model", "MODEL"] and "DATASET" in second
    assert list(NAMED_DATASETS) == datasets.names()


def test_a_papers_rows_come_with_its_command_and_claims(tmp_path):
    fill(Store(tmp_path / "results"), "acn", "Table 3", lambda job: first_right(60 if job.defense == "acn" else 20))
    page = written(tmp_path)
    assert shlex.join(commands(page)[0]) == "rvbench reproduce acn --table 3 --profile small --n 100"
    (conclusion,) = texts(page, '<p class="conclusion">(.*?)</p>')
    assert re.search(r"60\.0% for ACN.* 20\.0% for the plain.* holds", conclusion)
    assert texts(page, "neither confirms nor refutes") and not texts(page, r'https?:|\bsrc=|\bhref="[^#]')


def test_an_attack_that_was_measured_again_counts_both_times_and_has_one_command(tmp_path):
    store = Store(tmp_path / "results")
    for right in (first_right(60), first_right(70)[::-1]):
        fill(store, "acn", "Table 3", lambda job, right=right: right)
    assert {row["robust_accuracy"] for row in cli_json("leaderboard")} == {0.3}
    assert "30.0 [" in cli("tables", "acn", "--table", 3).stdout
    assert {words[1] for words in commands(written(tmp_path))} == {"reproduce"}


def test_two_versions_of_an_attack_give_one_figure_one_command_and_the_warnings_of_the_later(tmp_path):
    store = Store(tmp_path / "results")
    for version, right, code in ((3, first_right(60), "weak_search"), (4, first_right(70)[::-1], "unsettled")):
        stored_run(store, "fat", "cascade", 0.1, right, version=version, warnings=[{"code": code, "message": ""}])
    (row,) = cli_json("leaderboard")
    assert (row["attacks"], row["robust_accuracy"]) == ({"cascade": 0.3}, 0.3)
    assert [warning["code"] for warning in row["warnings"]] == ["unsettled"]
    page = written(tmp_path)
    assert [words[4:6] for words in commands(page)] == [["--attack", "cascade"]]
    assert re.findall(r"\d", *texts(page, '<span class="setting version">(.*?)</span>')) == ["3", "4", "2"]


def test_a_model_that_was_trained_again_has_two_rows_and_the_page_says_which_the_paper_uses(tmp_path):
    store = Store(tmp_path / "results")
    for model, right in (("gone", 30), ("shipped", 20)):
        stored_run(store, "acn", "cascade", 0.01, first_right(right), model=model)
    fill(store, "acn", "Table 3", lambda job: first_right(10) if (job.defense, job.eps) == ("acn", 0.01) else None)
    rows = cli_json("leaderboard")
    assert [(row["rank"], row["robust_accuracy"]) for row in rows] == [(1, 0.3), (2, 0.2), (3, 0.1)]
    said = texts(written(tmp_path), "<small>(Other weights.*?)</small>")
    assert ["paper" in text for text in said] == [False, False, True]


@pytest.mark.parametrize(("kind", "registry"), [("attacks", attacks), ("defenses", defenses)])
def test_every_built_in_method_is_explained(kind, registry):
    built_in = {name for name in registry.names() if registry[name].__module__.startswith("rvbench.")}
    missing = built_in - set(read_glossary()[kind])
    assert built_in and not missing, f"Add a line for each to [{kind}] in benchmark/reports/page/glossary.toml."


def test_the_command_writes_a_page_for_an_empty_store(tmp_path):
    result = cli("leaderboard", "--html", tmp_path / "site")
    assert result.exit_code == 0 and "There are no results" in result.stderr
    assert "rvbench run" in (tmp_path / "site/index.html").read_text()
    assert cli("leaderboard").exit_code == 2
