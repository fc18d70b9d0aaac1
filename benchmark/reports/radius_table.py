"""Results as a paper prints them: methods in rows, and radii in columns."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rvbench.core.radius import format_eps
from rvbench.records.summaries import WORST_CASE
from rvbench.reports.latex import ELL
from rvbench.reports.tables import Table

_NORMS = {"linf": f"{ELL}∞", "l2": f"{ELL}₂", "l1": f"{ELL}₁", "l0": f"{ELL}₀"}


class Entry(NamedTuple):
    method: str
    attack: str
    threat: Mapping[str, Any]  # has its norm and eps
    figure: str
    clean: str


def radius_table(caption: str, entries: Iterable[Entry]) -> Table:
    """Where all rows have the same attack, the caption names it."""
    figures: dict[str, dict[str, dict[str, str]]] = {}
    clean, columns = {}, {}
    for entry in entries:
        norm, eps = entry.threat["norm"], entry.threat["eps"]
        column = columns[norm, eps] = "Union" if eps is None else f"{_NORMS[norm]} {format_eps(eps)}"
        attack = "worst case" if entry.attack == WORST_CASE else entry.attack
        figures.setdefault(entry.method, {}).setdefault(attack, {})[column] = entry.figure
        clean[entry.method] = entry.clean
    attacks = {attack for by_attack in figures.values() for attack in by_attack}
    norms = [norm for norm, _ in columns]
    threats = [columns[key] for key in sorted(columns, key=lambda key: (key[1] is None, norms.index(key[0]), key[1]))]
    rows = [
        [
            *("" if index else method, attack if len(attacks) > 1 else "", "" if index else clean[method]),
            *(by_threat.get(threat, "\N{EN DASH}") for threat in threats),
        ]
        for method, by_attack in figures.items()
        for index, (attack, by_threat) in enumerate(by_attack.items())
    ]
    caption += f" Figures: {min(attacks)}." if len(attacks) == 1 and min(attacks) else ""
    return Table(caption, ["Method", "Attack", "Clean", *threats], rows, labels=2)
