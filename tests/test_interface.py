"""The names that the user docs show keep working. Every other name is private."""

import inspect
import re

import pytest

import rvbench
from helpers import ROOT
from rvbench.cli import main
from rvbench.core.target import Target
from rvbench.core.threat import Threat
from rvbench.defenses import detectors
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.stage import Batch

DOCS = "\n".join(page.read_text() for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])

COMMANDS = "run audit transfer detect certify distances corruptions train reproduce tables leaderboard compare"
FUNCTIONS = """evaluate entries load_defense load_detector load_results to_frame get_attack get_defense
register_attack register_defense register_detector"""
CLASSES = "Attack Defense LossDefense Detector Ensemble Guarded RejectClass Result UserError"


def test_the_commands_and_the_public_names():
    assert set(main.commands) >= {*COMMANDS.split(), "list"}
    assert all(callable(getattr(rvbench, name)) for name in f"{COMMANDS} {FUNCTIONS} {CLASSES}".split())


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (Target, "__call__"),
        (Threat, "eps direction project"),
        (Batch, "x y"),
        (Task, "channels height width classes"),
        (rvbench.Attack, "profiles version citation"),
        (rvbench.LossDefense, "craft build loss stages profiles version citation"),
        (rvbench.Detector, "scorer fit"),
        (rvbench.Ensemble, "combine"),
        (rvbench.Guarded, "guarded guarded_surrogate"),
        (detectors, "Scorer TrainedDetector"),
    ],
)
def test_what_a_plug_in_is_handed_or_declares(kind, names):
    assert set(names.split()) <= {*dir(kind), *getattr(kind, "__annotations__", ())}


def test_every_flag_in_a_command_of_the_docs_exists():
    lines = re.findall(r"rvbench (\w+)( [^`\n#|]*)", DOCS.replace("\\\n", " "))
    shown = {(name, flag) for name, rest in lines if name in main.commands for flag in re.findall(r" (--[\w-]+)", rest)}
    offered = {(name, flag) for name, command in main.commands.items() for each in command.params for flag in each.opts}
    assert len(shown) > 30 and {pair for pair in shown - offered if pair[1] != "--help"} == set()


def test_every_keyword_in_a_call_of_the_docs_exists():
    calls = re.findall(r"rvbench\.([a-z_]+)\(((?:[^()\n]|\([^()]*\))*)\)", DOCS)
    shown = {(name, key) for name, given in calls for key in re.findall(r"(\w+)=", re.sub(r"\(.*?\)", "", given))}
    assert len(shown) > 5
    assert {
        (name, key) for name, key in shown if key not in inspect.signature(getattr(rvbench, name)).parameters
    } == set()
