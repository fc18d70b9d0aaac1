"""The commands that make a leaderboard row again. Capitals stand for what the store does not record: users' paths."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from rvbench.core.radius import format_eps, parse_number
from rvbench.papers.results import Archive, fingerprint
from rvbench.records.schema import Json, StoredRun
from rvbench.records.summaries import attack_label, changes_label, latest_versions

# The registry would import torch.
NAMED_DATASETS = ("cifar10", "cifar100", "fashion-mini", "fashion-mnist", "tiny-imagenet")

AUDIT_ONLY = ("pgd_long", "autoattack_nearest")  # attacks that `run` does not know


class RowCommands:
    def __init__(self, archive: Archive) -> None:
        self.archive = archive
        self.of_papers = {entry["record"]: entry["command"] for entry in archive.entries.values() if "record" in entry}
        self.detectors = {record["detector"] for record in archive.detections}
        self.by_test = defaultdict(list)
        for record in archive.detections:
            self.by_test[_test_of(record, record["detector"])].append(record)

    def __call__(self, row: Json) -> list[str]:
        commands, alike = [], defaultdict(list)
        # A paper may sample its images, and `run` cannot. Its command also stands for earlier versions of the attack.
        of_papers = {
            (attack_label(run), run["seed"]): command
            for run in row["runs"]
            if self.of_papers and (command := self.of_papers.get(fingerprint(run)))
        }
        for run in latest_versions(row["runs"]):
            if command := of_papers.get((attack_label(run), run["seed"])):
                commands.append(command)
            elif detections := self.by_test.get(_test_of(run, run["source"])):
                commands += _detect_commands(run, detections)
            else:
                alike[tuple(self._words(run))].append(_typed(run["attack"]))
        for (verb, *words), attacks in alike.items():
            chosen = ["--attack", ",".join(dict.fromkeys(attacks))] if verb == "run" else []
            commands.append(shlex.join(["rvbench", verb, *words[:2], *chosen, *words[2:]]))
        return list(dict.fromkeys(commands))

    def _words(self, run: StoredRun) -> list[str]:
        """All but the attack."""
        source = run["source"]
        if run["attack"] in AUDIT_ONLY:
            nearest = [word for count in run["attack_changes"].values() for word in ("--nearest", str(count))]
            return ["audit", *_model_words(run), *nearest, *_test_words(run, [run["eps"]])]
        words = ["run", *_model_words(run)]
        if source:
            words += ["--source", "SOURCE" if ":" in source else source]
        return [*words, *_set_words(run["attack"], run["attack_changes"]), *_test_words(run, self._radii(run))]

    def _radii(self, run: StoredRun) -> list[float]:
        """A run may include the points found at smaller radii."""
        origin, smaller = run["provenance"], run["provenance"]["includes_eps"]
        if smaller is None:
            return [run["eps"]]
        for other in self.archive.runs.get((origin["model_key"], origin["data_sha256"], run["norm"], smaller), ()):
            if (attack_label(other), other["seed"]) == (attack_label(run), run["seed"]):
                return [*self._radii(other), run["eps"]]
        return [smaller, run["eps"]]


def _test_of(record: Mapping[str, Any], detector: str | None) -> tuple:
    """What a detection shares with the runs that were aimed at its detector."""
    fields = ("defense", "defense_changes", "dataset", "profile", "n", "seed", "norm", "eps")
    return detector, *(str(record[name]) for name in fields)


def _detect_commands(run: StoredRun, detections: list[Json]) -> Iterator[str]:
    """`detect` always runs an attack that ignores the detector too, so it is given one that the row has faced."""
    default: Json = {"attack": "pgd", "attack_changes": {}}
    unaware = next((record for record in detections if not record["aware"]), default)
    for aware in (record for record in detections if record["aware"]):
        words = ["rvbench", "detect", *_model_words(run), "--detector", aware["detector"]]
        words += [*_set_words(aware["detector"], aware["detector_changes"]), "--attack", unaware["attack"]]
        words += [*_set_words(unaware["attack"], unaware["attack_changes"]), *_set_words("", aware["attack_changes"])]
        yield shlex.join([*words, *_test_words(run, [run["eps"]])])


def _model_words(run: StoredRun) -> list[str]:
    name, changes = run["defense"], run["defense_changes"]
    if run["provenance"]["defense_settings"] is None:
        return ["--model", "MODEL"]
    return [
        "--defense",
        _typed(name),
        *(["--weights", "WEIGHTS"] if "trained_on" in changes else _set_words(name, changes)),
    ]


def _typed(method: str) -> str:
    """A method that was never registered is named as its class is, and only its file makes it known."""
    return f"FILE.py:{method}" if method[:1].isupper() else method


def _set_words(method: str, changes: Json) -> list[str]:
    prefix = f"{method}." if method else ""
    return [word for key, value in changes.items() for word in ("--set", prefix + _assignment(key, value))]


def _assignment(key: str, value: Any) -> str:
    """As in a name, such as eps=0.5/255, where that is exact."""
    typed = changes_label({key: value})
    return f"{key}={value}" if isinstance(value, float) and parse_number(typed.partition("=")[2]) != value else typed


def _test_words(run: StoredRun, radii: list[float]) -> list[str]:
    words = ["--norm", run["norm"], "--eps", ",".join(map(_exactly, radii))]
    words += ["--dataset", run["dataset"] if run["dataset"] in NAMED_DATASETS else "DATASET"]
    return [*words, "--profile", run["profile"], "--n", str(run["n"]), "--seed", str(run["seed"])]


def _exactly(eps: float) -> str:
    return format_eps(eps) if "/" in format_eps(eps) and parse_number(format_eps(eps)) == eps else repr(eps)
