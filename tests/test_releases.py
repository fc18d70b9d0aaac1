"""A program written against any release keeps working. The files in releases/ say what each one offered."""

import json

import pytest
from interface import interface

import rvbench
from helpers import ROOT

RELEASES = {file.stem: json.loads(file.read_text()) for file in sorted((ROOT / "tests/releases").glob("*.json"))}


def withdrawn(released, offered, path=""):
    """Everything in `released` that `offered` lacks or has changed."""
    if isinstance(released, list):
        return [f"{path}/{name}" for name in released if name not in offered]
    if not isinstance(released, dict):
        return [] if released in (offered, None) else [f"{path} was {released} and is {offered}"]
    missing = withdrawn(list(released), offered, path)
    return missing + [
        gone for key in released if key in offered for gone in withdrawn(released[key], offered[key], f"{path}/{key}")
    ]


def test_all_that_was_released_is_still_offered():
    offered = interface()
    for release in RELEASES.values():
        assert withdrawn({part: release[part] for part in offered}, offered) == []
        for function, known in release["arguments"].items():
            required = [name for name, each in offered["arguments"][function].items() if "default" not in each]
            assert set(required) <= set(known)


def test_a_withdrawal_is_noticed():
    released = {"flags": {"--n": "value", "--eps": "values"}, "json": ["n", "eps"]}
    found = withdrawn(released, {"flags": {"--eps": "value", "--new": "value"}, "json": ["eps", "new"]})
    assert found == ["/flags/--n", "/flags/--eps was values and is value", "/json/n"]


@pytest.mark.filterwarnings("ignore:.*does not apply")
@pytest.mark.parametrize(
    ("function", "keywords"), [pair for release in RELEASES.values() for pair in release.get("keywords", {}).items()]
)
def test_released_keywords_are_still_taken(function, keywords):
    """The wrong profile stops the call once its keywords have been accepted."""
    with pytest.raises(rvbench.UserError, match="Unknown profile 'wrong'"):
        getattr(rvbench, function)("acn", **dict.fromkeys(keywords) | {"profile": "wrong", "device": "cpu"})
