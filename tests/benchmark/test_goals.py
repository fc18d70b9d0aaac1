"""Unions of threats, classes, targeted goals and 8-bit points, against what is known of a linear model."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.optimize import linprog

import rvbench
from helpers import Linear, cli, cli_json, linear_problem, refusal
from rvbench.core.eight_bit import reachable, rounded
from rvbench.core.target import Target
from rvbench.core.threat import Threat
from rvbench.data import as_dataset
from rvbench.evaluation.targeted import two_class_problems

MODEL = ("--model", "helpers:Linear", "--dataset", "data.npz")


@pytest.fixture
def problem():
    model, x, _ = linear_problem(n=48)
    x = (x * 255).round() / 255
    y = model(x).argmax(1)
    np.savez("data.npz", x=x.numpy(), y=y.numpy())
    return model, x, y


def share(flags):
    return pytest.approx(float(np.mean(np.asarray(flags))))


def test_a_union_counts_an_image_only_if_it_survives_every_threat(problem):
    model, x, y = problem
    with torch.no_grad():  # in L1, the whole radius goes to the value with the steepest slope
        reach = 0.15 * (model.weight - model.weight[y][:, None]).abs().amax(2)
        l1 = (model(x) + reach <= model(x).gather(1, y[:, None])).all(1)
    linf = model.exactly_robust(x, y, 0.012)
    assert (linf & l1).sum() < min(linf.sum(), l1.sum())
    records = cli_json("run", *MODEL, "--threat", "linf:0.012,l1:0.15", "--per-class")
    assert [record["robust_accuracy"] for record in records] == [share(linf), share(l1), share(linf & l1)]
    union = records[-1]
    assert (union["norm"], union["eps"], union["threats"][1]) == ("union", None, {"norm": "l1", "eps": 0.15})
    for each in union["per_class"]:
        rows = y == each["label"]
        assert (each["n"], each["robust_accuracy"]) == (rows.sum(), share((linf & l1)[rows]))
    assert (linf & l1)[y == union["worst_class"]].float().mean() == min(
        e["robust_accuracy"] for e in union["per_class"]
    )
    assert cli_json("run", *MODEL, "--norm", "l1", "--eps", 0.15)[0]["cached"]
    table = cli("run", *MODEL, "--threat", "linf:0.012,l1:0.15", "--per-class", "--format", "csv").stdout
    *_, last = csv.DictReader(table.splitlines())
    assert (last["norm"], float(last["robust_accuracy"])) == ("union", share(linf & l1))


def can_be_driven(model, image, wanted, eps):
    """By a linear programme: whether the wanted class can lead all others at once."""
    weight = model.weight.detach().double().numpy()
    leads = np.delete(weight[wanted] - weight, wanted, 0)
    limits = np.c_[-leads, np.ones(len(leads))], leads @ (image.flatten().numpy() - 0.5)
    return linprog([0] * 36 + [-1], *limits, bounds=[(-eps, eps)] * 36 + [(None, None)]).fun < 0


@pytest.mark.parametrize(("rule", "eps"), [("least_likely", 0.07), (0, 0.035)])
def test_a_targeted_figure_meets_that_of_the_linear_programme(problem, rule, eps):
    model, x, y = problem
    wanted = model(x).argmin(1) if rule == "least_likely" else torch.zeros_like(y)
    rows = (wanted != y).nonzero().flatten().tolist()
    # Several classes must be overtaken at once, so a gradient search may miss an image at the very edge.
    inside, exact = (sum(can_be_driven(model, x[r], int(wanted[r]), e) for r in rows) for e in (0.99 * eps, eps))
    assert 0.2 < exact / len(rows) < 0.8
    (record,) = cli_json("run", *MODEL, "--target", rule, "--eps", eps)
    assert record["n"] == len(rows) and inside <= round(record["success_rate"] * len(rows)) <= exact
    assert "robust_accuracy" not in record


def test_the_two_classes_agree_with_the_model_behind_a_detector_too():
    class Watched(Linear, rvbench.Guarded):
        def guarded(self, x):
            return Linear.forward(self, x), x.mean((1, 2, 3)) - 0.5

    model, x, y = linear_problem(3)
    for kind in (model, Watched(3)):
        for _, shown, labels in two_class_problems(Target(kind), torch.arange(3)):
            logits, alarm = shown.guarded(x)
            assert torch.equal(logits.argmax(1) != labels, y == shown.model.wanted)
            assert torch.equal(alarm, Target(kind).guarded(x)[1]) and not hasattr(shown.model, "surrogate")


def test_other_goals_never_reach_the_ordinary_results(problem):
    common = ("run", *MODEL, "--attack", "fgsm,pgd", "--eps", 0.05)
    assert "driven to target %" in cli(*common, "--target", "random").stdout
    assert "linf 0.05, 8-bit" in cli(*common, "--8bit").stdout
    assert "never ranked" in refusal("leaderboard")
    assert not any(record["cached"] for record in cli_json(*common))
    assert all(record["cached"] for record in cli_json(*common, "--target", "random"))
    assert len(rvbench.load_results("results")) == 2
    assert "robust_accuracy" not in rvbench.load_results("results", "targeted")
    assert rvbench.load_results("results", "eight_bit")["eight_bit"].all()


def test_in_linf_eight_bits_leave_the_whole_levels_of_the_radius(problem):
    model, x, y = problem
    exact = model.exactly_robust(x, y, 5 / 255)
    assert not torch.equal(exact, model.exactly_robust(x, y, 5.9 / 255))
    assert torch.equal(rvbench.evaluate(model, (x, y), eps=5.9 / 255, eight_bit=True).robust, exact)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.02), ("l2", 0.05), ("l1", 0.1), ("l0", 1)])
def test_saved_files_give_the_same_verdicts(problem, norm, eps):
    model, x, y = problem
    (record,) = cli_json("run", *MODEL, "--norm", norm, "--eps", eps, "--8bit", "--save-adv", "out")
    files = as_dataset("out").test
    rows = [int(path.stem.split("-")[1]) for path in files.paths]
    points, labels = files[:]
    assert torch.equal(labels, y[rows]) and Threat(norm, eps).contains(points, x[rows]).all()
    assert 1 > record["robust_accuracy"] == share(model(points).argmax(1) == labels)
    if norm == "l2":  # rounding may cost half a level in each of 36 values, but the search on the grid loses less
        assert share(model.exactly_robust(x, y, eps, "l2")).expected <= record["robust_accuracy"]
        assert record["robust_accuracy"] <= share(model.exactly_robust(x, y, 0.99 * eps, "l2")).expected


@pytest.mark.parametrize("norm", ["linf", "l2", "l1", "l0"])
def test_rounded_points_are_on_the_grid_and_in_the_ball(norm):
    x = (torch.rand(64, 3, 5, 5) * 1.4 - 0.2).clamp(0, 1).mul(255).round() / 255
    for eps in [1, 4] if norm == "l0" else (10 ** (-3 * torch.rand(12))).tolist():
        threat = Threat(norm, eps)
        points = rounded(reachable(threat).project(x + torch.randn_like(x), around=x), x, threat)
        assert torch.equal((points * 255).round() / 255, points) and threat.contains(points, x).all()
        assert torch.equal(rounded(points, x, threat), points)


def test_mistakes_are_named(problem):
    Path("full").mkdir()
    Path("full/mine.png").write_text("mine")
    for flags, words in [
        (["--threat", "linf"], "like linf:8/255"),
        (["--threat", "l2:1", "--eps", "0.1"], "Leave out"),
        (["--threat", "linf:0.1,l0:1", "--attack", "fgsm"], "fgsm works in"),
        (["--target", "cat"], "number of a class"),
        (["--target", "10"], "from 0 to 9"),
        (["--target", "0", "--fail-under", "0.5"], "does not measure"),
        (["--save-adv", "out"], "With --8bit"),
        (["--8bit", "--save-adv", "full"], "new or empty folder"),
    ]:
        assert words in refusal("run", *MODEL, *flags)
    model, x, y = linear_problem()
    with pytest.raises(rvbench.UserError, match="`eight_bit` needs 8-bit images"):
        rvbench.evaluate(model, (x, y), eight_bit=True)


def test_eight_bits_say_when_they_shrink_the_radius(problem):
    assert "at least 1/255" in refusal("run", *MODEL, "--8bit", "--eps", 0.0039)
    remarks = {}
    for eps in ("0.031", "0.1", "8/255"):
        (record,) = cli_json("run", *MODEL, "--8bit", "--attack", "fgsm", "--eps", eps)
        remarks[eps] = [[each["message"].split()[10] for each in record[kind]] for kind in ("warnings", "notes")]
    assert remarks == {"0.031": [["7/255."], []], "0.1": [[], ["25/255."]], "8/255": [[], []]}


@pytest.mark.parametrize(
    ("names", "listed"),
    [(sorted(map(str, range(12))), True), (range(1, 13), True), (range(12), False), (list("abcdefghijkl"), False)],
)
def test_saved_files_read_back_with_the_flags_that_made_them(names, listed):
    _, x, _ = linear_problem(12, n=120)
    pixels, names = (x * 255).round().byte(), list(map(str, names))
    for row, label in enumerate(Linear(12)(pixels / 255).argmax(1).tolist()):
        Path("photos", names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[row, 0].numpy()).save(f"photos/{names[label]}/{row}.png")
    Path("names.txt").write_text("\n".join(names))
    flags = "run", *MODEL[:2], "--model-arg", "classes=12", "--attack", "fgsm", *["--classes", "names.txt"] * listed
    (made,) = cli_json(*flags, "--dataset", "photos", "--eps", "1/255", "--8bit", "--save-adv", "out")
    (read,) = cli_json(*flags, "--dataset", "out", "--eps", 0)
    assert made["clean_accuracy"] == 1 > made["robust_accuracy"] == read["clean_accuracy"] > 0.2


def test_a_typed_threat_overrides_the_radii_of_a_file_and_the_reverse(problem):
    for line, flags, eps in [("eps = 0.01", ("--threat", "l2:0.05"), 0.05), ('threat = "l2:1"', ("--eps", 0.02), 0.02)]:
        Path("run.toml").write_text(line)
        assert [each["eps"] for each in cli_json("run", *MODEL, "--config", "run.toml", *flags)] == [eps]
