"""The attacks of the evidence page, by the names under which its records hold them."""

from dataclasses import replace
from typing import Any

from rvbench.attacks import Attack, attacks
from rvbench.attacks.cascade.attack import Cascade
from rvbench.attacks.cascade.schedule import SCHEDULES, Schedule

SEEDS = 0, 1, 2
STANDARD = SCHEDULES["standard"]


def changed(**changes: Any) -> Attack:
    class Changed(Cascade):
        def schedule(self) -> Schedule:
            return replace(STANDARD, **changes)

    return Changed()


def without_moves(*names: str) -> Attack:
    rungs = [rung._replace(moves=tuple(move for move in rung.moves if move not in names)) for rung in STANDARD.rungs]
    return changed(rungs=tuple(rungs))


ABLATIONS = {
    "without softening": changed(softens=False),
    "without soft and explore": without_moves("soft", "explore"),
    "without borrow": without_moves("borrow"),
    "without wide and cross": without_moves("wide", "cross"),
    "without polish and near_best": without_moves("polish", "near_best"),
    "without windows": changed(queries=0),
    "without the ranking": changed(floor=1e3),  # all distances are then alike, so only broken images pay
}
RIVALS = {
    "pma": attacks["pma"](),
    "mm3": attacks["minimum_margin"](),
    "mm9": attacks["minimum_margin"](targets=9),
    "mm+": attacks["minimum_margin"](targets=9, steps=100),
    "pf_a3 short": attacks["pf_a3"](restarts=1),
    "pf_a3": attacks["pf_a3"](),
}
RUNS = {"cascade": Cascade(), "thorough": Cascade(effort="thorough"), **RIVALS, **ABLATIONS}
