"""What a program can rely on: flags, public names, arguments, settings and JSON fields.

`python tests/interface.py FILE.json` writes it down for a release. Never write an existing release's file again.
"""

import inspect
import json
import sys
import tempfile
from dataclasses import fields, is_dataclass
from pathlib import Path

import rvbench
from rvbench.cli import main
from rvbench.core.target import Target
from rvbench.core.threat import Threat
from rvbench.defenses.detectors import Scorer
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.stage import Batch

# A plug-in is handed these, or derives from them.
HANDED_OUT = Target, Threat, Batch, Task, Scorer


def flags():
    def kind(option):
        return "switch" if getattr(option, "is_flag", False) else "values" if option.multiple else "value"

    return {
        name: {flag: kind(option) for option in command.params for flag in option.opts}
        for name, command in main.commands.items()
    }


def arguments(function):
    """Each one's place, if it may be given by position, and its default."""
    found = {}
    for place, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind is not parameter.VAR_KEYWORD:
            found[name] = {"place": place if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else None}
            found[name] |= {} if parameter.default is parameter.empty else {"default": repr(parameter.default)}
    return found


def attributes(kind):
    own = {name for parent in kind.__mro__ if parent.__module__.startswith("rvbench") for name in vars(parent)}
    own |= {field.name for field in fields(kind)} if is_dataclass(kind) else set()
    return sorted(name for name in own if not name.startswith("_"))


def json_fields(store):
    """Of one small call of each command."""
    small = {"n": 8, "results": store}
    records = {
        "run": rvbench.run("standard,pgd_at", "fgsm,pgd", **small),
        "run --dry-run": rvbench.run("standard", "fgsm", dry_run=True, **small),
        "audit": rvbench.audit("standard", eps=0.3, **small),
        "transfer": rvbench.transfer("vanilla", "fgsm", **small),
        "detect": rvbench.detect("mae_det", "fgsm", settings={"orthogonal_pgd.steps": 1}, n=2, results=store),
        "train": rvbench.train("standard"),
        "leaderboard": rvbench.leaderboard(store),
        "compare": rvbench.compare("standard", "pgd_at", store),
        "reproduce": rvbench.reproduce("mae", table="1", profile="quick", results=store),
        "list": rvbench.entries("attacks"),
    }
    return {command: sorted(set.intersection(*map(set, found))) for command, found in records.items()}


def interface():
    public = {name: getattr(rvbench, name) for name in rvbench.__all__}
    classes = {kind.__name__: kind for kind in [*filter(inspect.isclass, public.values()), *HANDED_OUT]}
    with tempfile.TemporaryDirectory() as store:
        printed = json_fields(store)
    return {
        "names": sorted(public),
        "flags": flags(),
        "arguments": {name: arguments(value) for name, value in public.items() if not inspect.isclass(value)},
        "attributes": {name: attributes(kind) for name, kind in classes.items()},
        "settings": {f"{e['kind']} {e['name']}": sorted(e.get("settings", ())) for e in rvbench.entries()},
        "json": printed,
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(interface(), indent=1) + "\n")
