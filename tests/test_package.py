"""The wheel is small, and a first run needs nothing else."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from helpers import ROOT, cli
from rvbench.defenses.weight_files import SHIPPED, read_weights, shipped_file

SOURCES = ("core", "attacks", "defenses", "benchmark", "results", "weights")
OFFLINE = "import socket; socket.socket.connect = None; from rvbench.cli import main; main()"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, because a build leaves files in its folder."""
    clone = tmp_path_factory.mktemp("clone")
    for name in SOURCES:
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=clone, check=True, capture_output=True)
    (file,) = clone.glob("dist/*.whl")
    return file


def test_the_wheel_is_small_and_gives_a_first_run_and_the_tables(wheel, monkeypatch):
    assert wheel.stat().st_size <= 12_000_000
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
    monkeypatch.delenv("RVBENCH_RESULTS")
    environment = os.environ | {"PYTHONPATH": str(Path("site").resolve())}

    def installed(*arguments):
        command = [sys.executable, "-c", OFFLINE, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")

    first = installed("run", "--defense", "mae_ens", "--attack", "fgsm", "--n", "4", "--no-train", "--json")
    assert json.loads(first.stdout)[0]["clean_accuracy"] > 0.5
    for flags in ([], ["acn", "--profile", "small", "--format", "csv"]):
        assert installed("tables", *flags).stdout.splitlines() == cli("tables", *flags).stdout.splitlines()
    assert "--results" in installed("tables", "acn", "--table", "1").stderr


def test_the_package_has_the_quick_weights_and_a_clone_finds_the_others():
    assert {read_weights(file)[1]["profile"] for file in SHIPPED.rglob("*.safetensors")} == {"quick"}
    larger = sorted((ROOT / "weights").glob("*.safetensors"))
    assert larger and [shipped_file(file.name).resolve() for file in larger] == larger
