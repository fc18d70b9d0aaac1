"""The attacks and settings that the search chooses from, with the published ranges."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from rvbench.attacks.adaptive.a3.losses import LOSSES, SearchedLoss

if TYPE_CHECKING:
    from optuna import Trial


class Range(NamedTuple):
    """Inclusive. Whole bounds give whole values."""

    low: float
    high: float
    log: bool = False


_REPEATS, _TARGETS, _STEPS = Range(1, 9), Range(1, 8), Range(20, 199)

SPACE = {
    "fgsm": {"repeats": Range(10, 10_000, log=True), "targets": _TARGETS},
    "pgd": {"steps": _STEPS, "step_size": Range(0.001, 1.0, log=True), "repeats": _REPEATS, "targets": _TARGETS},
    "apgd": {"steps": _STEPS, "rho": Range(0.5, 0.9), "repeats": _REPEATS, "targets": _TARGETS},
    "deepfool": {"steps": Range(30, 30), "candidates": Range(2, 9)},
    "fab": {"steps": Range(10, 199), "overshoot": Range(1.0, 1.2), "pull_back": Range(0.7, 1.0)}
    | {"repeats": _REPEATS, "targets": _TARGETS},
    "square": {"steps": Range(2000, 7999), "area": Range(0.5, 0.9), "repeats": Range(1, 2), "targets": Range(1, 2)},
    "nes": {"steps": Range(20, 79), "step_size": Range(0.01, 0.1, log=True), "pairs": Range(200, 5000, log=True)}
    | {"targets": Range(1, 2)},
}
_WITHOUT_LOSS = ("deepfool", "fab")

# The order in which an attack that costs too much is cut down, and how far each time.
_CUTS = (
    *(("repeats", 1), ("pairs", 10), ("steps", 10), ("targets", 1)),
    *(("candidates", 1), ("pairs", 1), ("steps", 1)),
)


@dataclass(frozen=True)
class Candidate:
    """One attack of the space. It is targeted if `values` has a number of targets."""

    method: str
    values: Mapping[str, float]
    loss: SearchedLoss = field(default_factory=SearchedLoss)
    network: int = 0  # which of the networks on offer it runs on

    def __str__(self) -> str:
        values = [
            f"{name} {value if isinstance(value, int) else f'{value:.3g}'}" for name, value in self.values.items()
        ]
        return f"{self.method}({', '.join(values + [f'loss {self.loss}'] * (self.method not in _WITHOUT_LOSS))})"

    def count(self, name: str, default: int = 1) -> int:
        return int(self.values.get(name, default))

    @property
    def passes(self) -> int:
        """Forward passes of an image that resists, for each draw, at most."""
        per_step = 2 if self.method == "fab" else self.count("candidates") + 2 * self.count("pairs", 0)
        per_run = self.count("steps") * per_step + (3 if self.method == "fab" else 1)
        return self.count("repeats") * self.count("targets") * per_run

    def within(self, limit: int, classes: int) -> "Candidate":
        """Cut down to `limit` passes, and to the wrong classes that there are."""
        values = dict(self.values)

        def passes_with(name: str, value: int) -> int:
            return replace(self, values=values | {name: value}).passes

        for name in values.keys() & {"targets", "candidates"}:
            values[name] = min(values[name], classes - 1)
        for name, least in _CUTS:
            if (most := int(values.get(name, 0))) > least:
                values[name] = least + bisect_right(range(least + 1, most + 1), limit, key=partial(passes_with, name))
        return replace(self, values=values)


# Tried before any random trial, because a small search could otherwise miss the two attacks that most often work.
FIRST_TRIALS = (
    {"method": "apgd", "targeted": False, "loss": "ce", "apgd.steps": 100, "apgd.rho": 0.75, "apgd.repeats": 1},
    {"method": "apgd", "targeted": True, "loss": "l1", "softmax": False, "difference": True}
    | {"apgd.steps": 100, "apgd.rho": 0.75, "apgd.repeats": 1, "apgd.targets": 8},
)


def suggest(trial: "Trial", methods: list[str], classes: int, networks: int) -> Candidate:
    method = trial.suggest_categorical("method", methods)
    targeted = method == "fab" if method in _WITHOUT_LOSS else trial.suggest_categorical("targeted", [False, True])
    values: dict[str, float] = {}
    for name, (low, high, log) in SPACE[method].items():
        if name == "targets" and not targeted:
            continue
        if isinstance(low, int):
            values[name] = trial.suggest_int(f"{method}.{name}", low, int(high), log=log)
        else:
            values[name] = trial.suggest_float(f"{method}.{name}", low, high, log=log)
    loss = SearchedLoss() if method in _WITHOUT_LOSS else _suggest_loss(trial, targeted, classes)
    return Candidate(method, values, loss, trial.suggest_categorical("network", range(networks)))


def _suggest_loss(trial: "Trial", targeted: bool, classes: int) -> SearchedLoss:
    name = trial.suggest_categorical("loss", [name for name in LOSSES if name != "dlr" or classes >= 4])
    softmax = name != "ce" and trial.suggest_categorical("softmax", [False, True])
    difference = targeted and name != "logit_matching" and trial.suggest_categorical("difference", [False, True])
    return SearchedLoss(name, softmax, difference)
