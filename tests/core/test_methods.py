import random
import sys
from typing import ClassVar, Literal

import numpy as np
import pytest
import torch

from rvbench.core.errors import UserError
from rvbench.core.files import atomic_write
from rvbench.core.method import Method
from rvbench.core.registry import Registry
from rvbench.core.seeds import seeded


class Parent(Method):
    steps: int = 1
    rate: float = 1.0
    fast: bool = False
    mode: Literal["a", "b"] = "a"
    profiles: ClassVar = {"quick": {"steps": 2, "rate": 2.0}, "fashion": {"steps": 3}, "small/fashion": {"steps": 4}}


class Child(Parent):
    rate: float = 9.0


def test_the_more_specific_profile_wins():
    keys = [("paper", ""), ("quick", ""), ("quick", "fashion"), ("small", "fashion")]
    assert [Parent.create(*key).steps for key in keys] == [1, 2, 3, 4]
    assert (Child.create("quick").steps, Child.create("quick").rate) == (2, 9.0)


def test_medium_starts_from_small():
    class Longer(Parent):
        profiles: ClassVar = {"small": {"rate": 3.0, "fast": True}, "medium": {"rate": 5.0}}

    assert Parent.create("medium", "fashion") == Parent.create("small", "fashion") == Parent(steps=4)
    assert (Longer.create("medium"), Longer.create("small").rate) == (Longer(rate=5.0, fast=True), 3.0)


def test_a_setting_declared_again_wins_without_annotations_in_the_class_dict():
    class Recent(Parent):
        rate: float = 9.0

    del Recent.__annotations__  # as from Python 3.14 on
    assert Recent.create("quick").rate == 9.0


def test_an_added_setting_enters_keys_only_when_it_is_used():
    class Later(Parent):
        noise: float = 0.0
        added_settings = ("noise",)

    assert Later(steps=5).keyed_settings() == Parent(steps=5).keyed_settings() == Parent(steps=5).settings()
    assert Later(noise=0.1).keyed_settings() == Parent().settings() | {"noise": 0.1}

    class Latest(Later):
        blur: float = 0.0
        added_settings = ("blur",)

    assert Latest().keyed_settings() == Parent().settings()


def test_settings_as_typed():
    assert Parent.create(steps="7", rate="8/255", fast="True", mode="b") == Parent(
        steps=7, rate=8 / 255, fast=True, mode="b"
    )


@pytest.mark.parametrize(
    ("setting", "says"),
    [
        ({"stpes": 1}, "Did you mean steps"),
        ({"steps": "1.5"}, "whole number"),
        ({"rate": "nan"}, "finite"),
        ({"rate": "-1"}, "negative"),
        ({"fast": "maybe"}, "true or false"),
        ({"mode": "c"}, "Known: a, b"),
    ],
)
def test_bad_settings(setting, says):
    with pytest.raises(UserError, match=says):
        Parent.create(**setting)


def test_a_default_without_annotation_is_not_silently_ignored():
    with pytest.raises(TypeError, match="annotation"):
        type("Careless", (Parent,), {"steps": 5})


def test_registry_protects_built_in_names_and_finds_entry_points(tmp_path, monkeypatch):
    registry = Registry("gadget")
    registry.register("wrench")(Registry)
    with pytest.raises(UserError, match="taken"):
        registry.register("wrench")(str)
    (tmp_path / "their_gadgets.py").write_text("spanner = 42")
    (info := tmp_path / "theirs-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[rvbench.gadgets]\nspanner = their_gadgets:spanner\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert (registry.names(), registry["spanner"]) == (["spanner", "wrench"], 42)
    del sys.modules["their_gadgets"]
    with pytest.raises(UserError, match="Did you mean wrench"):
        registry["wrnch"]


def test_seeded_blocks_repeat_and_leave_no_trace():
    def draw():
        return torch.rand(()).item(), np.random.rand(), random.random()

    with seeded("outer"):
        expected = draw(), draw()
    with seeded("outer"):
        first = draw()
        with seeded("inner"):
            inner = draw()
        assert (first, draw()) == expected
    assert not set(inner) & set(first)


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
