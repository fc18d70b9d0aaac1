import csv
import io
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from paper_stores import fill, first_right, stored_run, stored_transfer
from scipy import stats

from helpers import ROOT, SHARED, cli, refusal
from rvbench.core.keys import digest
from rvbench.papers.cells import CellSpec, Scale
from rvbench.papers.claims import difference
from rvbench.papers.drawing import neighbour_agreement
from rvbench.papers.experiment import chosen_exhibits, load_papers
from rvbench.papers.results import Archive, Results, Value, _detection, entry_key, fingerprint, write_entry
from rvbench.records.detection import DetectorScores, detection_fields
from rvbench.records.store import Store
from rvbench.reports.papers import report_files

TEXTS = {"mae": "masked-adaptive-ensemble.txt", "acn": "acn-ensembles.txt"}


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "results")


def lines(*arguments):
    result = cli("tables", *arguments, "--format", "csv")
    assert result.exit_code == 0, result.stderr
    return list(csv.DictReader(io.StringIO(result.stdout)))


def values(source, *arguments):
    return {(line["row"], line["column"]): line["value"] for line in lines(*arguments) if line["source"] == source}


def plain(label):
    label = "Ours" if label in ("Masked ensemble", "Guided detector") else label
    return re.sub(r"[\s$_{}]", "", label)


@pytest.mark.skipif(not (SHARED / "papers").is_dir(), reason="needs the papers' texts")
@pytest.mark.parametrize("name", TEXTS)
def test_published_figures_are_the_papers_cell_by_cell(name):
    (paper,), text = load_papers(name), (SHARED / "papers" / TEXTS[name]).read_text(encoding="utf-8")
    printed = {}
    for number, body in re.findall(r"Table (\d): (.*?)(?=Table \d: |\Z)", text, re.DOTALL):
        body = body.replace("w/o GB w/o MSA\t92.3 92.9\t91.9 92.8", "w/o GB\t92.3\t91.9\nw/o MSA\t92.9\t92.8")
        for label, figures in re.findall(r"(?<=[\t\n])([A-Za-z$][^\t\n]*+)((?:\t\d+\.\d+)+)(?=[\t\n])", body):
            printed[number, plain(label)] = list(map(float, figures.split()))
    ours = {}
    for exhibit in paper.exhibits.values():
        for cell, value in paper.published(exhibit).items():
            ours.setdefault((exhibit.name[6], plain(cell.row)), []).append(value)
    if name == "mae":
        assert f"with {ours.pop(('1', 'Total'))[0]}*M* parameters in total" in text
        assert f"total parameters of {ours.pop(('1', plain('Baselines' + chr(39) + ' backbone')))[0]}*M*" in text
    assert ours == printed


def test_columns_are_in_the_papers_order():
    published = values("published", "mae", "--table", "2,3")
    assert published["Masked ensemble", "AutoAttack 4/255"] == "49.8"
    assert published["Masked ensemble", "PF-A3 8/255"] == "44.7"
    assert published["Masked ensemble", "tiny-imagenet A3"] == "21.4"
    assert values("published", "acn", "--table", "3")["C-ACN 0.075", "PGD 0.01"] == "39.65"


def test_an_empty_store_measures_nothing_and_gives_each_command():
    measured = [line for line in lines("all") if line["source"] != "published"]
    assert {line["value"] for line in measured} == {"not run"}
    for command in {line["command"] for line in measured}:
        _, _, paper, flag, number, *rest = command.split()
        asked = (number, ()) if flag == "--table" else ((), number)
        assert chosen_exhibits(load_papers(paper), *asked) and rest == ["--profile", "small"]


def test_protocol_and_worst_case_are_kept_apart(store):
    robust = {"a3": first_right(60), "pf_a3": ~first_right(10), "cascade": first_right(55)}
    fill(store, "mae", "Table 4b", lambda job: robust[job.attack])
    protocol = values("paper's protocol", "mae", "--table", "4b")
    assert [protocol["w/ AE", column] for column in ("Standard", "A3", "PF-A3")] == ["100.00", "60.00", "90.00"]
    assert values("worst case", "mae", "--table", "4b")["w/ AE", "Worst case"] == "45.00"
    assert "60.0 [49.7, 69.7]" in cli("tables", "mae", "--table", "4b").stdout
    model = ["mae_ens", (), "cifar10", "small", None]
    stored_run(store, "mae_ens", "square", 8 / 255, first_right(30), model=model)
    stored_run(store, "mae_ens", "square", 16 / 255, first_right(0), model=model)
    worst = values("worst case", "mae", "--table", "4b")
    assert (worst["w/ AE", "Worst case"], worst["w/o AE", "Worst case"]) == ("20.00", "45.00")


def test_there_is_no_worst_case_without_cascade(store):
    fill(store, "acn", "Table 3", lambda job: first_right(50) if job.attack == "pgd" else None)
    assert set(values("paper's protocol", "acn", "--table", "3").values()) == {"50.00"}
    assert set(values("worst case", "acn", "--table", "3").values()) == {"not run"}


def test_a_cell_takes_no_run_of_another_scale_or_origin(store):
    fill(store, "acn", "Table 3", lambda job: first_right(50))
    fill(store, "acn", "Table 3", lambda job: first_right(70), settings={"epochs": 1})
    stored_run(store, "acn", "pgd", 0.031, first_right(900, 1000))

    def shown(*flags):
        return set(values("paper's protocol", "acn", *flags).values()) - {"not run"}

    assert shown("--table", "3") == {"50.00"}
    assert shown("--table", "3", "--set", "epochs=1") == {"70.00"}
    assert "VARIANT with epochs=1" in cli("tables", "acn", "--set", "epochs=1").stdout
    assert shown("--table", "4") == shown("--n", 1000) == shown("--profile", "paper", "--n", 100) == set()


def test_quick_is_never_called_the_papers_data():
    measured = [line for line in lines("all", "--profile", "quick") if line["source"] != "published"]
    assert {line["dataset"] for line in measured} == {"fashion-mini"}
    assert not any(re.search(r"cifar|imagenet|mnist|\bC-", line["row"] + line["column"]) for line in measured)


@pytest.mark.parametrize(
    ("adaptive", "cascade", "expected"),
    [(80, 80, ["holds", "holds"]), (80, 20, ["holds", "fails"]), (52, 52, ["undecided"] * 2), (20, 20, ["fails"] * 2)],
)
def test_verdicts_under_both_protocols(store, adaptive, cascade, expected):
    def robust(job):
        return first_right(50 if job.settings else cascade if job.attack == "cascade" else adaptive)

    fill(store, "mae", "Table 4b", robust, clean=lambda job: first_right(80 if job.settings else 95))
    assert [line["value"] for line in lines("mae") if line["row"].startswith("The adaptive")] == expected


@pytest.mark.parametrize(("seeds", "expected"), [((80, 81, 79), "holds"), ((95, 90, 55), "undecided")])
def test_training_noise_can_undo_a_verdict(store, seeds, expected):
    def robust(job):
        return first_right(seeds[dict(job.settings)["train_seed"]] if job.defense == "acn" else 50)

    fill(store, "acn", "Table seeds", robust)
    found = [line for line in lines("acn") if "small radius" in line["row"] and "3 training seeds" in line["column"]]
    assert [line["value"] for line in found] == [expected] * 2


def verdicts(paper, start, *flags):
    """The words and the explanations of the first claim that starts so."""
    found = [line for line in lines(paper, *flags) if line["table"] == "Claims" and line["row"].startswith(start)][:2]
    return [line["value"] for line in found], " ".join(line["note"] for line in found)


@pytest.mark.parametrize(
    ("clean", "signs", "reason"),
    [
        (39, 1.0, "the adaptive mix of the encoders is near chance (39.0%"),
        (95, 0.01, "beyond noise is 0.010"),
        (95, None, "no stored evidence shows that the method was active"),
    ],
)
@pytest.mark.parametrize("adaptive", [1, 38])
def test_a_claim_is_not_tested_on_weak_or_inactive_models(store, clean, signs, reason, adaptive):
    def robust(job):
        return first_right(20 if job.settings else adaptive)

    fill(store, "mae", "Table 4b", robust, lambda job: first_right(clean), signs=signs)
    words, explained = verdicts("mae", "The adaptive")
    assert words == ["not tested"] * 2 and reason in explained


def test_signs_of_other_weights_are_no_evidence(store):
    fill(store, "mae", "Table 4b", lambda job: first_right(50), settings={"train_seed": 1})
    fill(store, "mae", "Table 4b", lambda job: first_right(50), signs=None)
    assert "no stored evidence" in verdicts("mae", "The adaptive")[1]


@pytest.mark.parametrize(("fat", "expected"), [(10, "not tested"), (90, "fails")])
def test_a_weak_rival_cannot_make_a_claim_hold_and_does_not_hide_a_failure(store, fat, expected):
    def robust(job):
        return first_right({"mae_ens": 50, "fat": fat}.get(job.defense, 10))

    fill(store, "mae", "Table 2", robust, lambda job: first_right(20 if job.defense == "trades" else 95))
    assert verdicts("mae", "The masked ensemble beats every baseline on robust")[0] == [expected] * 2


@pytest.mark.parametrize(("fat", "expected"), [(10, "not run"), (50, "not run"), (57, "not run"), (90, "fails")])
def test_a_claim_can_fail_but_not_hold_before_all_its_rivals_have_been_run(store, fat, expected):
    """Seven images would decide one comparison, but not one of the many that the claim has."""
    right = {"mae_ens": first_right(50), "fat": first_right(fat)}
    fill(store, "mae", "Table 2", lambda job: right.get(job.defense))
    words, explained = verdicts("mae", "The masked ensemble beats every baseline on robust")
    assert words == [expected] * 2
    assert ("6 of its 30 comparisons have been run" in explained) == (expected == "fails")


@pytest.mark.parametrize(
    ("acn", "spread", "expected"),
    [
        (450, None, "fails"),
        (475, None, "undecided"),
        (475, 10, "fails"),
        (450, 60, "undecided"),
        (550, 60, "undecided"),
    ],
)
def test_one_seed_cannot_decide_within_the_spread_between_seeds(store, acn, spread, expected):
    def of_seed(job):
        return first_right(500 + spread * (dict(job.settings)["train_seed"] == 1), 1000)

    fill(store, "acn", "Table 3", lambda job: first_right(acn if job.defense == "acn" else 500, 1000), n=1000)
    if spread:
        fill(store, "acn", "Table seeds", of_seed, n=1000)
    found = [line for line in lines("acn") if line["column"].startswith("Table 3")]
    assert [line["value"] for line in found] == [expected] * 2
    assert ("another training seed" in found[0]["note"]) == (expected == "undecided")


def test_a_verdict_names_its_measure_and_both_models(store):
    fill(store, "acn", "Table 3", lambda job: first_right(20 if job.defense == "acn" else 60))
    found = "fails: the accuracy under the attack PGD at radius 0.01 is 40.0 points lower for ACN"
    assert found in cli("tables", "acn").stdout


@pytest.mark.parametrize(
    ("profile", "table", "claim", "expected"),
    [
        ("small", "Table 2", "The masked ensemble beats every baseline on robust", "fails"),
        ("medium", "Table control", "The masked ensemble beats every baseline on robust", "fails"),
        ("small", "Figure 6", "Masking 45%", "fails"),
        ("medium", "Figure 6", "Masking 45%", "not tested"),
    ],
)
def test_a_start_from_features_that_are_not_robust_leaves_robustness_untested(store, profile, table, claim, expected):
    def right(job):
        return first_right(50 if job.defense == "mae_ens" and dict(job.settings).get("mask_ratio") != 0.8 else 90)

    fill(store, "mae", table, right, right, profile=profile)
    assert verdicts("mae", claim)[0] == [expected] * 2


def rows_of(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| ")]


def test_a_method_has_one_row_with_its_published_figures_and_one_worst_case(store):
    right = {"pf_a3": first_right(50), "cascade": first_right(40)}
    fill(store, "mae", "Table 4b", lambda job: right.get(job.attack, first_right(45)))
    header, average, adaptive = rows_of(cli("tables", "mae", "--table", "4b").stdout)
    assert header == ["Method", "Standard", "A3", "PF-A3", "Worst case"]
    assert average[2:] == ["45.0 [35.0, 55.3] (38.9)", "50.0 [39.8, 60.2] (39.4)", "40.0 [30.3, 50.3]"]
    assert adaptive[3] == "50.0 [39.8, 60.2] (44.7)"


def test_what_was_not_run_is_left_out_and_mentioned_once(store):
    fill(store, "acn", "Table 3", lambda job: first_right(50) if job.eps == 0.01 else None)
    printed = cli("tables", "acn").stdout
    assert printed.count("not run") == printed.count("--table 3 ") == printed.count("### acn Table") == 1
    assert rows_of(printed)[0] == ["Method", "PGD 0.01", "Worst case, cifar10 at 0.01"]


def test_entries_of_the_first_release_keep_their_keys():
    papers = {paper.name: paper for paper in load_papers("all")}
    for entry in Store(ROOT / "tests/formats/v1/store").all("papers"):
        assert entry_key(papers[entry["paper"]], Scale(**entry["scale"]), CellSpec(**entry["job"])) == entry["key"]


def test_at_medium_a_costly_attack_lowers_the_worst_case_on_its_own_images(store):
    robust = {"cascade": first_right(256, 512), "pf_a3": ~first_right(64, 256)}
    fill(store, "mae", "Table 4b", lambda job: robust[job.attack], profile="medium", n=512)
    shown = {(line["source"], line["column"]): line for line in lines("mae", "--table", "4b") if line["row"] == "w/ AE"}
    assert (shown["worst case", "Worst case"]["value"], shown["paper's protocol", "PF-A3"]["value"]) == (
        "37.50",
        "75.00",
    )
    assert shown["paper's protocol", "PF-A3"]["scale"] == "profile medium, n = 256"
    assert [shown["paper's protocol", "A3"][name] for name in ("value", "command")] == ["not run", ""]


@pytest.mark.parametrize(("profile", "pf_a3_images", "joined"), [("small", 512, "25.00"), ("medium", 256, "37.50")])
@pytest.mark.parametrize("changed", ["model_key", "weights_sha256"])
def test_a_worst_case_joins_the_attacks_on_the_same_weights_only(store, profile, pf_a3_images, joined, changed):
    robust = {"cascade": first_right(256, 512), "a3": first_right(512, 512)}
    robust["pf_a3"] = ~first_right(pf_a3_images // 4, pf_a3_images)
    fill(store, "mae", "Table 4b", lambda job: robust[job.attack], profile=profile, n=512)
    runs = {fingerprint(run): run for run in store.all("runs")}
    for entry in list(store.all("papers")):
        if "record" in entry and entry["job"]["attack"] == "pf_a3":
            run = runs[entry["record"]]
            store.path("runs", digest(run)).unlink(missing_ok=True)
            run["provenance"][changed] += "0"
            store.write("runs", digest(run), run)
            store.write("papers", entry["key"], entry | {"record": fingerprint(run)})
    worst = values("worst case", "mae", "--table", "4b")["w/ AE", "Worst case"]
    assert worst == (joined if changed == "model_key" else "not run")


def test_the_worst_case_of_transfer_counts_the_attacks_of_other_tables_on_the_same_members(store):
    (paper,) = load_papers("acn")
    scale = paper.scale("small", 100)
    for job in paper.exhibits["Table 5"].jobs(scale):
        record = stored_transfer(store, [job.defense, job.dataset], job.attack, job.eps, first_right(50))
        write_entry(store, paper, scale, job, "", {"record": fingerprint(record)})
    stored_transfer(store, ["acn", "cifar10"], "pgd_margin", 0.031, ~first_right(20))
    stored_transfer(store, ["vanilla", "cifar10"], "pgd_margin", 0.1, first_right(0))
    worst = values("worst case", "acn", "--table", "5")
    assert (worst["C-ACN 0.075", "Worst case"], worst["C-Vanilla", "Worst case"]) == ("30.00", "50.00")


def test_a_loss_near_zero_keeps_its_digits(store):
    (paper,) = load_papers("acn")
    scale = paper.scale("small")
    job = paper.exhibits["Table active"].jobs(scale)[0]
    observed = {"classification_loss": 3.2e-6, "gradient_ratio": 12.0, "contrastive_rise": 0.0, "weights_sha256": ""}
    write_entry(store, paper, scale, job, "", {"observed": observed})
    printed = re.sub(" +", " ", cli("tables", "acn", "--table", "active").stdout)
    assert "| F-ACN, seed 0 | 3.2e-06 | 12.000 | 0.000 |" in printed and "on fashion-mnist, profile" in printed


def test_a_verdict_names_the_numbers_of_images_that_it_rests_on(store):
    claims = [line for line in lines("acn", "--profile", "medium") if line["table"] == "Claims"]
    assert {("clean accuracy" in line["row"], line["scale"]) for line in claims} == {
        (True, "profile medium, n = 10000"),
        (False, "profile medium, n = 1000"),
    }


def test_a_line_of_a_csv_says_whose_protocol_it_has_and_how_many_images():
    shown = lines("mae", "--table", "4b,5-controls", "--results", ROOT / "results")
    measured = [line for line in shown if line["source"] not in ("published", "worst case")]
    sources = {(line["table"], line["source"]) for line in measured}
    assert sources == {("Table 4b", "paper's protocol"), ("Table 5-controls", "measured")}
    ours = {line["column"]: line["scale"] for line in measured if line["row"] == "Guided detector"}
    assert (ours["Flagged, clean"][-3:], ours["Evades, aware 4/255"][-3:]) == ("256", "207")


def files_of(store, profile):
    (paper,) = load_papers("mae")
    return report_files(Results(Archive(store), paper, paper.scale(profile, 100)))


def test_medium_runs_what_its_budget_allows():
    (paper,) = load_papers("mae")
    scale = paper.scale("medium")
    jobs = {job for exhibit in paper.exhibits.values() for job in exhibit.jobs(scale) if not job.detector}
    counts = {job.attack or job.kind: paper.image_count(scale, job) for job in jobs}
    assert (counts["all_clean"], counts["cascade"], counts["pf_a3"]) == (10_000, 512, 256)
    costly = {(job.attack, job.defense) for job in jobs if job.attack in ("autoattack", "a3") and not job.view}
    assert costly == {("autoattack", "mae_ens"), ("autoattack", "pgd_at"), ("a3", "pgd_at")}
    assert {job.defense for job in jobs if job.dataset != "cifar10"} == {"mae_ens", "pgd_at", "fat"}
    assert {job.dataset for job in jobs} == {"cifar10", "cifar100"}
    assert {paper.image_count(scale, job) for job in paper.exhibits["Figure 7"].jobs(scale)} == {256}
    assert len({dict(job.settings).get("mask_ratio") for job in jobs} - {None}) == 4


def test_the_ways_of_scoring_are_drawn_beside_the_published_figure(store):
    fill(
        store,
        "mae",
        "Table scoring",
        lambda job: None if job.view else first_right(10 if job.attack_settings else 30),
        profile="medium",
    )
    (axes,) = files_of(store, "medium")["mae-figure-scoring.png"].axes
    assert [bar.get_width() for bar in axes.patches] == pytest.approx([30, 30, 10, 30])
    assert axes.get_yticklabels()[2].get_text() == "AutoAttack's rand version (n = 100)"
    assert list(axes.lines[-1].get_xdata()) == [45.3, 45.3]


def test_the_warm_start_is_stated_wherever_its_figures_stand_but_not_in_a_picture(store):
    for exhibit in ("Figure 6", "Table 2"):
        fill(store, "mae", exhibit, lambda job: first_right(40), profile="medium")
    files = files_of(store, "medium")
    sections = files["mae.md"].split("### mae")[1:]
    assert len(sections) > 3 and all("warm start" in section for section in sections)
    assert "(mae-figure-6.png)" in files["mae.md"] and files["mae-figure-6.png"].get_suptitle() == ""
    assert all("warm start" in line["note"] for line in lines("mae", "--table", "2") if line["source"] != "published")


@pytest.mark.parametrize(("settings", "stated"), [({"whiten": True}, "reads whitened"), (None, "without whitening")])
def test_a_departure_is_stated_only_for_results_that_have_it(store, settings, stated):
    (paper,) = load_papers("mae")
    observed = {"flagged": 0.5, "n": 10} | ({"provenance": {"defense_settings": settings}} if settings else {})
    jobs = paper.exhibits["Table 5-controls"].jobs(paper.scale("small"))
    job = next(job for job in jobs if (job.kind, job.detector) == ("noise", "mae_det"))
    write_entry(store, paper, paper.scale("small"), job, "", {"observed": observed})
    assert re.findall("reads whitened|without whitening", cli("tables", "mae", "--table", "5-controls").stdout) == [
        stated
    ]


def test_neighbours_agree_in_clusters_and_not_in_a_mixture():
    points = np.arange(40.0).reshape(20, 2) ** 2
    assert neighbour_agreement(points, np.arange(20) < 10) == 0.95
    assert neighbour_agreement(points, np.arange(20) % 2) == 0


def test_with_many_images_the_seed_interval_is_students():
    shares = [0.6, 0.65, 0.72]
    pairs = [[Value(s, per_image=first_right(s * 1e5, 100_000) * 1.0) for s in (share, 0.5)] for share in shares]
    assert difference(pairs)[1] == pytest.approx(
        tuple(stats.ttest_1samp(np.array(shares) - 0.5, 0).confidence_interval()), abs=1e-3
    )


def test_detection_scores_average_to_the_balanced_accuracy():
    random = np.random.default_rng(0)
    clean = DetectorScores(random.random((200, 1)) < 0.1, random.normal(-1, 1, (200, 1)))
    attacked = DetectorScores(random.random((200, 1)) < 0.4, random.normal(0.5, 1, (200, 1)))
    record = detection_fields(clean, attacked) | {"n": 200, "warnings": [], "provenance": {"data_sha256": ""}}
    record["outcomes"] = {"clean": clean.to_json(), "attacked": attacked.to_json()}
    assert _detection(record, "balanced_accuracy").per_image.mean() == pytest.approx(record["balanced_accuracy"])


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and booktabs")
def test_latex_compiles_and_fits_the_page(store, tmp_path):
    settings = {"arch": r"\input{x}%_#&"}
    for exhibit in ("Table 2", "Table 3"):
        fill(store, "mae", exhibit, lambda job: first_right(60 - len(job.defense)), settings=settings)
    body = cli("tables", "all", "--format", "latex", "--n", 100, "--set", f"arch={settings['arch']}").stdout
    page = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}" + body + r"\end{document}"
    (tmp_path / "tables.tex").write_text(page)
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "tables"], capture_output=True, text=True)
    assert done.returncode == 0 and r"\toprule" in body, done.stdout[-2000:]
    assert max(map(float, re.findall(r"([\d.]+)pt too wide", done.stdout)), default=0) < 40


def test_tables_and_figures_need_no_torch(store, tmp_path):
    fill(store, "mae", "Figure 6", lambda job: first_right(40))
    fill(store, "mae", "Figure 4", lambda job: first_right(40) if job.dataset == "cifar10" else None)
    code = "import sys, rvbench.cli; rvbench.tables('all', results='results', output='out')"
    code += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    tables = {f"{paper}.{suffix}" for paper in TEXTS for suffix in ("md", "tex", "csv")}
    assert {file.name for file in (tmp_path / "out").iterdir()} == tables | {"mae-figure-4.png", "mae-figure-6.png"}


def test_a_figure_names_only_the_datasets_that_were_measured(store):
    fill(store, "mae", "Figure 4", lambda job: first_right(40) if job.dataset == "cifar10" else None)
    report = files_of(store, "small")["mae.md"]
    assert "Measured on cifar10, profile" in report.partition("(mae-figure-4.png)")[2] and "--figure 4" in report


def test_mistakes_name_their_cure():
    assert "Known: acn, all, mae" in refusal("tables", "mea")
    assert "4a" in refusal("tables", "mae", "--table", "9")
    assert "quick" in refusal("tables", "mae", "--profile", "tiny")
    assert "at least 1" in refusal("tables", "mae", "--n", "0")
