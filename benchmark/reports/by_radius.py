"""Results as a paper prints them: methods in rows, and radii in columns."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from rvbench.core.radius import format_eps
from rvbench.records.ranking import board_of
from rvbench.records.summaries import WORST_CASE, attack_label, defense_label
from rvbench.reports import listings
from rvbench.reports.columns import CERTIFIED, CLEAN, DRIVEN, ROBUST, detected, listing, share
from rvbench.reports.labels import (
    Record,
    attacker_label,
    detector_label,
    distinct_labels,
    profiles_label,
    scale,
    scales,
)
from rvbench.reports.latex import ELL
from rvbench.reports.listings import Records
from rvbench.reports.tables import Cell, Table, in_percent, pivot

_NORMS = {"linf": f"{ELL}∞", "l2": f"{ELL}₂", "l1": f"{ELL}₁", "l0": f"{ELL}₀"}


class Entry(NamedTuple):
    method: str
    attack: str
    threat: Record  # has its norm and eps
    figure: Cell
    clean: Cell = ""


def radius_table(caption: str, entries: Sequence[Entry]) -> Table:
    """Where all rows have the same attack, the caption names it. A method and its clean accuracy stand once."""
    entries = [each._replace(attack="worst case") if each.attack == WORST_CASE else each for each in entries]
    methods = list(dict.fromkeys(each.method for each in entries))
    attacks, norms = {each.attack for each in entries}, [each.threat["norm"] for each in entries]
    threats = sorted((norms.index(each.threat["norm"]), each.threat["eps"], _heading(each.threat)) for each in entries)
    clean = {each.method: each.clean for each in entries}
    cells = (
        ({"Method": method, "Attack": attack * (len(attacks) > 1), "Clean": clean[method]}, _heading(threat), figure)
        for method, attack, threat, figure, _ in sorted(entries, key=lambda each: methods.index(each.method))
    )
    order = [heading for _, _, heading in sorted(threats, key=lambda threat: threat[1] is None)]
    table = pivot(caption + f" Figures: {min(attacks)}." * (len(attacks) == 1), cells, order)
    once = [heading in ("Method", "Clean") for heading in table.header]
    rows = [
        ["" if index and is_once else cell for cell, is_once in zip(row, once, strict=True)]
        for _, alike in groupby(table.rows, lambda row: row[0])
        for index, row in enumerate(alike)
    ]
    return Table(table.caption, table.header, rows)


def _heading(threat: Record) -> str:
    return "Union" if threat["eps"] is None else f"{_NORMS[threat['norm']]} {format_eps(threat['eps'])}"


def _bounds(method: str, attack: str, record: Record) -> list[Entry]:
    """The figure of the attacks and that of the proof, where the record has them."""
    attacked = DRIVEN(record) if record.get("robust_accuracy") is None else ROBUST(record)
    figures = (attack, attacked), ("certified", CERTIFIED(record))
    return [Entry(method, name, record, figure, CLEAN(record)) for name, figure in figures if figure]


def runs(records: Records) -> Iterator[Table]:
    """Also for targeted runs and certificates."""
    entries, attack, first = [], "stored attacks", records[0]
    for record in records:
        if "attack" in record and "threats" not in record:  # a union stands beside the figures that it combines
            attack = attack_label(record)
        entries += _bounds(defense_label(record), attack, record)
    figure = f"Share driven to the target {first['target']}" if "target" in first else "Accuracy"
    where = scales(records) + ("; 8-bit examples" if first.get("eight_bit") else "")
    where += f"; {first['queries']:,} queries for each attack" if "queries" in first else ""
    entries.sort(key=lambda entry: entry.attack == "certified")
    yield radius_table(f"{figure} in %, with 95% intervals ({where}).{listings.between(records)}", entries)
    yield from listings.queries(records)
    if classes := [row for row in listings.by_class(records) if "label" in row]:
        names = [f"{defense_label(row)}, {row['class']} (n = {row['n']})" for row in classes]
        entries = [_bounds(name, attack_label(row), row)[0] for name, row in zip(names, classes, strict=True)]
        yield radius_table(f"Accuracy in % by class ({scale(first)}), with 95% intervals.", entries)


def detections(records: Records) -> Iterator[Table]:
    for name, words in (("balanced_accuracy", "Balanced accuracy in %"), ("auroc", "AUROC")):
        caption = f"{words} in front of {defense_label(records[0])} ({scale(records[0])}), with 95% intervals."
        entries = [Entry(detector_label(each), attacker_label(each), each, detected(name)(each)) for each in records]
        yield radius_table(caption, entries)


def distances(records: Records) -> Iterator[Table]:
    caption = f"{next(listings.distances(records)).caption} The norm is {records[0]['norm']} ({scale(records[0])})."
    yield listing(caption, ["defense", "clean %", "median distance", "not found", "curve"], records)


def trainings(records: Records) -> Iterator[Table]:
    yield listing(f"Test accuracy with 95% intervals ({scales(records)}).", ["defense", "clean %"], records)


def leaderboard(records: Records) -> Iterator[Table]:
    """One for each set of images. With one threat, its columns are the attacks."""
    for (dataset, n, images), alike in groupby(records, lambda row: board_of(row)[:3]):
        rows = list(alike)
        if len(set(map(board_of, rows))) == 1:
            yield from listings.leaderboard(rows)
            continue
        labels, words = distinct_labels(rows), {True: "worst case", False: "weak attacks only"}
        entries = [entry for row in rows for entry in _bounds(labels[row["model"]], words[row["strong"]], row)]
        yield radius_table(f"Accuracy in % on {dataset} (images {images}), n = {n}, with 95% intervals.", entries)


def comparisons(records: Records) -> Iterator[Table]:
    """A name may stand for other models, or n for other images, so a table holds one pair of clean accuracies."""

    def setting(record: Record) -> tuple:
        return record["measure"], record["dataset"], record["n"], profiles_label(record), record["clean_accuracies"]

    for (measure, dataset, n, profiles, _), alike in groupby(records, setting):
        entries = []
        for each in alike:
            attacks = ", ".join(each["attacks"])
            for side, name in enumerate((each["first"], each["second"])):
                robust, clean = (in_percent(each[f"{kind}_accuracies"][side]) for kind in ("robust", "clean"))
                entries.append(Entry(name, attacks, each, robust, clean))
            gaps = share("difference")(each), share("clean_difference", "clean_ci95")(each)
            entries.append(Entry("Difference", attacks, each, *gaps))
        figure = "Accuracy" if measure == "robust" else "The members' accuracy on each other's examples"
        where = dataset + f", profile {profiles}" * bool(profiles)
        yield radius_table(f"{figure} in % on {where}, n = {n}. Differences are paired, with 95% intervals.", entries)
