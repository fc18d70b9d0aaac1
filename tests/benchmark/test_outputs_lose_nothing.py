"""An output replaces only an unchanged output of rvbench's, and never an input."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import rvbench
from helpers import ROOT, cli, linear_problem, refusal
from rvbench.core.outputs import require_replaceable, write_output
from rvbench.defenses import weight_files

MODEL, X, Y = linear_problem(2, n=12)
SMALL = "--defense", "standard", "--n", 2
RUN = "run", *SMALL, "--attack", "fgsm"
(SHIPPED,) = weight_files.SHIPPED.glob("standard-03*")

COMMANDS = {
    "a.npz": (*RUN, "--save-adv", "a.npz"),
    "out/9/adversarial-000000.png": (*RUN, "--8bit", "--save-adv", "out"),
    "show.png": (*RUN, "--show", "show.png"),
    "plot.svg": (*RUN, "--plot", "plot.svg"),
    "site/index.html": ("leaderboard", "--html", "site"),
    "out/acn.tex": ("tables", "acn", "--results", "empty", "--output", "out"),
    f"out/{SHIPPED.name}": ("train", "--defense", "standard", "--output", "out"),
}
SLOW_COMMANDS = {
    **{f"{name}.png": (name, *SMALL, "--plot", f"{name}.png") for name in ("audit", "certify", "distances")},
    "transfer.pdf": ("transfer", "--ensemble", "acn", "--plot", "transfer.pdf"),
    "detect.png": ("detect", "--detector", "mae_det", "--plot", "detect.png"),
    "out/mae-figure-4.png": ("tables", "all", "--output", "out"),
    "results/reports/quick/acn.md": ("reproduce", "acn", "--profile", "quick"),
}


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def run(**options):
    return rvbench.run(model=MODEL, attack="fgsm", eps=2 / 255, **options)


@pytest.fixture
def photos():
    for row, (image, label) in enumerate(zip((X[:, 0] * 255).byte().numpy(), Y.tolist(), strict=True)):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/{label}/{row}.png")
    return "photos"


@pytest.mark.parametrize(("name", "command"), (COMMANDS | SLOW_COMMANDS).items(), ids=COMMANDS | SLOW_COMMANDS)
def test_a_foreign_file_is_refused_before_anything_is_written(name, command):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("mine")
    assert f"{name} would be replaced" in refusal(*command)
    assert files() == {Path(name): b"mine"}


@pytest.mark.parametrize(("name", "command"), COMMANDS.items(), ids=COMMANDS)
def test_an_output_is_replaced_until_it_is_edited(name, command):
    assert [cli(*command).exit_code for _ in range(2)] == [0, 0]
    edited = Path(name).read_bytes() + b"% mine"
    Path(name).write_bytes(edited)
    assert "move that file away" in refusal(*command)
    Path(name).rename("kept")
    assert cli(*command).exit_code == 0 and Path(name).is_file() and Path("kept").read_bytes() == edited


@pytest.mark.parametrize("name", ["adv.npz", "missing/../adv.npz", "here/adv.npz", "soft.npz", "hard.npz", "~/adv.npz"])
def test_no_spelling_replaces_an_input_that_rvbench_wrote(name, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    run(dataset=(X, Y), save_adv="adv.npz")
    Path("here").symlink_to(".")
    Path("soft.npz").symlink_to("adv.npz")
    Path("hard.npz").hardlink_to("adv.npz")
    before = Path("adv.npz").read_bytes()
    with pytest.raises(rvbench.UserError, match="is an input"):
        run(dataset="adv.npz", save_adv=name)
    run(dataset="adv.npz", save_adv="other.npz")
    assert Path("adv.npz").read_bytes() == before and (np.load("other.npz")["x"] != np.load("adv.npz")["x"]).any()


def test_examples_that_a_list_names_are_inputs(photos):
    run(dataset=photos, eight_bit=True, save_adv="out")
    rows = [f"{path},{path.parent.name}" for path in sorted(Path("out").glob("*/*.png"))]
    Path("list.csv").write_text("\n".join(["path,label", *rows]))
    for dataset in ("out", "list.csv"):
        with pytest.raises(rvbench.UserError, match="is an input"):
            run(dataset=dataset, eight_bit=True, save_adv="out")


@pytest.mark.parametrize("command", ["run", "audit", "certify", "distances", "transfer"])
def test_no_plot_replaces_an_image_that_a_csv_lists_even_for_training(command, photos):
    Path("list.csv").write_text(f"path,label,split\nown.png,0,train\n{min(Path(photos).glob('*/*'))},0,test")
    with write_output(Path("own.png")) as file:
        file.write(b"an earlier output")
    models = ["--model", "helpers:Linear"] * (2 if command == "transfer" else 1)
    assert "is an input" in refusal(command, *models, "--dataset", "list.csv", "--plot", "own.png")


@pytest.mark.parametrize("output", [{"show": "photos/0/new.png"}, {"save_adv": "photos/adv", "eight_bit": True}])
def test_no_picture_joins_the_dataset(photos, output):
    with pytest.raises(rvbench.UserError, match="outside that folder"):
        run(dataset=photos, **output)
    run(dataset=photos, show="photos/beside.png")
    assert run(dataset=photos)[0]["n"] == len(X)


def test_two_outputs_cannot_share_a_name():
    assert "overlap" in refusal(*RUN, "--plot", "a.png", "--show", "./a.png")


def test_a_folder_that_cannot_be_made_is_refused_before_the_work():
    Path("file").write_text("mine")
    assert "Choose another folder" in refusal(*RUN, "--plot", "file/a.png")
    assert list(files()) == [Path("file")]


def test_a_file_that_appears_during_the_work_is_kept():
    with pytest.raises(rvbench.UserError, match="would be replaced"), write_output(Path("a.png")):
        Path("a.png").write_text("mine")
    assert files() == {Path("a.png"): b"mine"}


def test_a_ledger_beside_the_outputs_outlives_the_cache():
    Path("paper/.rvbench-written").mkdir(parents=True)
    for contents in (b"first", b"second"):
        with write_output(Path("paper/figures/a.png")) as file:
            file.write(contents)
        assert not Path("cache").exists() and Path("paper/figures/a.png").read_bytes() == contents


def test_the_committed_reports_can_be_written_again():
    """If this fails, remove the report that it names and write it with `rvbench tables --output`."""
    reports = list(shutil.copytree(ROOT / "results/reports", Path("reports")).glob("[!.]*/*"))
    for path in reports:
        require_replaceable(path)
    assert reports
