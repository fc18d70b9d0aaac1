"""The figures and tables of the evidence, from the records that evidence.py stores."""

import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from evidence_parts.runs import ABLATIONS, RUNS, SEEDS, STANDARD
from page_parts.stores import RESULTS
from rvbench.attacks.cascade.schedule import MOVES

Record = dict[str, Any]

RECORDS = RESULTS / "evidence"
TITLES = {
    "cascade": "`cascade`",
    "thorough": "`cascade`, `effort=thorough`",
    "pma": "`pma`",
    "mm3": "`minimum_margin` (MM3)",
    "mm9": "`minimum_margin`, 9 targets (MM9)",
    "mm+": "`minimum_margin`, 9 targets of 100 steps (MM+)",
    "pf_a3 short": "`pf_a3`, `restarts=1`",
    "pf_a3": "`pf_a3`",
    "autoattack": "AutoAttack",
}


def read(folder: Path) -> list[Record]:
    """Runs of an older version of an attack say nothing about today's, so they are left out."""
    records = [json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))]
    for record in records:
        record["runs"] = {
            key: run
            for key, run in record["runs"].items()
            if key.startswith("autoattack") or run["version"] == RUNS[key.partition("/")[0]].version
        }
    measured = (record for record in records if "cascade/0" in record["runs"])
    return sorted(measured, key=lambda each: (bool(each.get("own")), bool(each["developed_on"]), each["name"]))


def _run(record: Record, name: str, seed: int = 0) -> Record:
    return record["runs"].get(f"{name}/{seed}", {})


def _left(run: Record) -> int:
    return run["robust"].count("1")


def _only_broken_by(run: Record, other: Record) -> int:
    return sum(ours < theirs for ours, theirs in zip(run["robust"], other["robust"], strict=True))


def _ratio(record: Record, rival: str, cost: str) -> float | None:
    """Times are compared only if they were taken on the same day and the same kind of machine."""
    theirs, ours = _run(record, rival), _run(record, "cascade")
    is_comparable = cost == "passes" or all(theirs.get(key) == ours[key] for key in ("date", "machine"))
    return theirs[cost] / ours[cost] if theirs and is_comparable else None


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: int = 1) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))


def _subject(record: Record) -> tuple[str, str]:
    return f"`{record['name']}`{'*' * bool(record['developed_on'])}", f"{record['norm'].capitalize()} {record['eps']}"


def _spread(values: list[float], digits: int = 0) -> str:
    low, middle, high = (f"{each(values or [0]):.{digits}f}" for each in (min, statistics.median, max))
    return f"{middle} ({low} to {high})" if values else ""


def cases(folder: Path = RECORDS) -> str:
    def row(record: Record) -> list[Any]:
        theirs, ours = _run(record, "autoattack"), _run(record, "cascade")
        seeds = ", ".join(str(_left(run)) for seed in SEEDS if (run := _run(record, "cascade", seed)))
        compared = [_left(theirs), seeds, _only_broken_by(theirs, ours)] if theirs else ["", seeds, ""]
        ratios = [_ratio(record, "autoattack", cost) for cost in ("passes", "seconds")]
        costs = [ours["passes"] / record["n"], *ratios]
        return [*_subject(record), record["n"], *compared, *(f"{each:.0f}" if each else "" for each in costs)]

    header = "Model", "Threat", "n", "AutoAttack", "`cascade`", "Missed", "Passes an image", "Fewer passes", "Faster"
    return _table(header, map(row, read(folder)), 2)


def summary(folder: Path = RECORDS) -> str:
    """Over the first n test images alone, since a chosen set of images would skew it."""
    usual = [record for record in read(folder) if not record.get("chosen_images")]
    groups = [
        ("Untouched", "autoattack", [each for each in usual if not each["developed_on"] and not each.get("own")]),
        *(("All", rival, usual) for rival in ("autoattack", "pma")),
    ]
    rows = []
    for title, rival, group in groups:
        if both := [(_run(each, rival), _run(each, "cascade")) for each in group if _run(each, rival)]:
            left = [f"{sum(map(_left, runs)):,}" for runs in zip(*both, strict=True)]
            missed = sum(_only_broken_by(*pair) for pair in both)
            passes, times = (
                [r for each in group if (r := _ratio(each, rival, cost))] for cost in ("passes", "seconds")
            )
            digits, timed = int(rival == "pma"), f", {len(times)} cases" * (0 < len(times) < len(both))
            rows.append(
                [
                    title,
                    TITLES[rival],
                    len(both),
                    *left,
                    missed,
                    _spread(passes, digits),
                    _spread(times, digits) + timed,
                ]
            )
    header = "Models", "Rival", "Cases", "It leaves", "`cascade` leaves", "Missed", "Fewer passes", "Faster"
    return _table(header, rows, 2)


def _by_attack(titles: dict[str, str], folder: Path, *, by_cost: bool) -> str:
    complete = [record for record in read(folder) if all(_run(record, name) for name in titles)]
    runs = {name: [_run(record, name) for record in complete] for name in titles}
    images = max(1, sum(record["n"] for record in complete))
    passes = {name: sum(run["passes"] for run in runs[name]) / images for name in titles}
    rows = [
        [titles[name], *map(_left, runs[name]), sum(map(_left, runs[name])), f"{passes[name]:,.0f}"]
        for name in (sorted(titles, key=passes.__getitem__) if by_cost else titles)
    ]
    return _table(
        ["Attack", *(", ".join(_subject(each)).replace("*", "") for each in complete), "Total", "Passes an image"], rows
    )


def rivals(folder: Path = RECORDS) -> str:
    return _by_attack({name: title for name, title in TITLES.items() if name != "pma"}, folder, by_cost=True)


def ablation(folder: Path = RECORDS) -> str:
    return _by_attack({"cascade": "`cascade`"} | {name: name for name in ABLATIONS}, folder, by_cost=False)


def sources(folder: Path = RECORDS) -> str:
    return ", ".join(sorted({record["source"] for record in read(folder) if record["source"]}, key=str.lower))


def moves() -> str:
    rungs = {name: ", ".join(str(rung.steps) for rung in STANDARD.rungs if name in rung.moves) for name in MOVES}
    rows = [
        [
            f"`{name}`",
            move.start,
            "all" if move.explores else "nearest",
            rungs[name],
            *(f"{each:g}" for each in (move.step, move.softness, move.widening, move.share)),
        ]
        for name, move in MOVES.items()
    ]
    return _table(["Move", "Start", "Arms", "In rounds of", "First step", "Softness", "Radius", "Share"], rows, 4)


def constants() -> str:
    names = (field.name for field in fields(STANDARD) if field.name not in ("rungs", "softens", "rough_norms"))
    return ", ".join(f"`{name}` {getattr(STANDARD, name)}" for name in names)
