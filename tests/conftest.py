import os

# The suite runs one process on each core. Numerical libraries read this when they are first imported.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

from rvbench.api.entries import REGISTRIES
from rvbench.core.devices import keep_freed_memory

torch.set_num_threads(1)
keep_freed_memory()

# torch lists its tensor constructors at the first use of a device context. If that use is by transformers, which swaps
# out linspace while it loads a model, every later `with torch.device("meta")` misses linspace.
with torch.device("meta"):
    torch.empty(0)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own cache, results and working folder, and the same random numbers every time."""
    monkeypatch.setenv("RVBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("RVBENCH_RESULTS", str(tmp_path / "results"))
    monkeypatch.delenv("RVBENCH_DATA", raising=False)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def own_methods():
    """What a test registers ends with it. Built-in methods stay, since their modules are imported only once."""
    before = {registry: dict(registry._entries) for registry in REGISTRIES.values()}
    yield
    for registry, entries in before.items():
        built_in = {name: each for name, each in registry._entries.items() if each.__module__.startswith("rvbench.")}
        registry._entries = entries | built_in


@pytest.fixture
def few_planted(monkeypatch):
    """The binarization test takes most of a small audit's time."""
    monkeypatch.setattr("rvbench.evaluation.measures.audit.PLANTED_IMAGES", 2)
