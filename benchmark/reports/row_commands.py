"""The commands that make a leaderboard row again. Capitals stand for what the store does not record: users' paths."""

import shlex
from collections import defaultdict

from rvbench.core.radius import format_eps
from rvbench.papers.results import Archive, fingerprint
from rvbench.records.schema import RankedRow, StoredRun
from rvbench.records.summaries import attack_label

# The registry would import torch.
NAMED_DATASETS = ("cifar10", "cifar100", "fashion-mini", "fashion-mnist", "tiny-imagenet")

AUDIT_ONLY = "pgd_long"  # an attack that `run` does not know


class RowCommands:
    def __init__(self, archive: Archive) -> None:
        self.archive = archive
        self.of_papers = {entry["record"]: entry["command"] for entry in archive.entries.values() if "record" in entry}
        self.detectors = {record["detector"] for record in archive.records.values() if "detector" in record}

    def __call__(self, row: RankedRow) -> list[str]:
        # A paper may sample its images, and `run` cannot.
        commands = [self.of_papers[key] for key in map(fingerprint, row["runs"]) if key in self.of_papers]
        alike = defaultdict(list)
        for run in row["runs"]:
            if fingerprint(run) not in self.of_papers:
                alike[tuple(self._words(run))].append(run["attack"])
        for (verb, *words), attacks in alike.items():
            chosen = ["--attack", ",".join(attacks)] if verb == "run" else []
            commands.append(shlex.join(["rvbench", verb, *words[:2], *chosen, *words[2:]]))
        return list(dict.fromkeys(commands))

    def _words(self, run: StoredRun) -> list[str]:
        """All but the attack."""
        name, source, changes = run["defense"], run["source"], run["defense_changes"]
        is_own, is_guarded = run["provenance"]["defense_settings"] is None, source in self.detectors
        verb = "detect" if is_guarded else "audit" if run["attack"] == AUDIT_ONLY else "run"
        words = [verb, *(["--model", "MODEL"] if is_own else ["--defense", name])]
        if source:
            words += ["--detector", source] if is_guarded else ["--source", "MODEL" if ":" in source else source]
        settings = {f"{run['attack']}.{key}": value for key, value in run["attack_changes"].items()}
        if "trained_on" in changes:
            words += ["--weights", "WEIGHTS"]
        else:
            settings |= {f"{name}.{key}": value for key, value in changes.items()}
        words += [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
        words += ["--norm", run["norm"], "--eps", ",".join(map(_exactly, self._radii(run)))]
        words += ["--dataset", run["dataset"] if run["dataset"] in NAMED_DATASETS else "DATASET"]
        return [*words, "--profile", run["profile"], "--n", str(run["n"]), "--seed", str(run["seed"])]

    def _radii(self, run: StoredRun) -> list[float]:
        """A run may include the points found at smaller radii."""
        origin, smaller = run["provenance"], run["provenance"]["includes_eps"]
        if smaller is None:
            return [run["eps"]]
        for other in self.archive.runs.get((origin["model_key"], origin["data_sha256"], run["norm"], smaller), ()):
            if (attack_label(other), other["seed"]) == (attack_label(run), run["seed"]):
                return [*self._radii(other), run["eps"]]
        return [smaller, run["eps"]]


def _exactly(eps: float) -> str:
    return format_eps(eps) if "/" in format_eps(eps) else repr(eps)
