"""Writes docs/evidence.md from the records that evidence.py stores. Every figure on the page is computed here."""

import json
import statistics
from pathlib import Path

from rvbench.attacks import attacks

ROOT = Path(__file__).resolve().parents[2]
RECORDS, PAGE = ROOT / "results/evidence", ROOT / "docs/evidence.md"
TEMPLATE = Path(__file__).with_name("evidence_page.md")
SEEDS = 0, 1, 2
# The name of a run: an attack and its settings.
RUNS = {
    "cascade": ("cascade", {}),
    "thorough": ("cascade", {"effort": "thorough"}),
    "mm3": ("minimum_margin", {}),
    "mm9": ("minimum_margin", {"targets": 9}),
    "mm+": ("minimum_margin", {"targets": 9, "steps": 100}),
    "pf_a3 short": ("pf_a3", {"restarts": 1}),
    "pf_a3": ("pf_a3", {}),
    "mora": ("mora", {}),
}
TITLES = {
    "cascade": "`cascade`",
    "thorough": "`cascade`, `effort=thorough`",
    "mm3": "`minimum_margin` (MM3)",
    "mm9": "`minimum_margin`, 9 targets (MM9)",
    "mm+": "`minimum_margin`, 9 targets of 100 steps (MM+)",
    "pf_a3 short": "`pf_a3`, `restarts=1`",
    "pf_a3": "`pf_a3`",
    "autoattack": "AutoAttack",
}


def read(folder):
    """Runs of an older version of an attack say nothing about today's, so they are left out."""
    records = [json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))]
    for record in records:
        record["runs"] = {
            key: run
            for key, run in record["runs"].items()
            if key.startswith("autoattack") or run["version"] == attacks[RUNS[key.partition("/")[0]][0]].version
        }
    measured = (record for record in records if run_of(record, "cascade"))
    return sorted(measured, key=lambda r: (bool(r.get("own")), bool(r["developed_on"]), r["name"]))


def run_of(record, name, seed=0):
    return record["runs"].get(f"{name}/{seed}")


def left(run):
    return run["robust"].count("1")


def only_broken_by(run, other):
    return sum(ours < theirs for ours, theirs in zip(run["robust"], other["robust"], strict=True))


def time_ratio(record, name):
    """None unless both were timed on the same kind of machine."""
    theirs, ours = run_of(record, "autoattack"), run_of(record, name)
    is_comparable = theirs and ours and theirs["seconds"] and theirs["machine"] == ours["machine"]
    return theirs["seconds"] / ours["seconds"] if is_comparable else None


def table(header, rows, text_columns=1):
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))


def shown(value, form="{:,.0f}"):
    return "" if value is None else form.format(value)


def subject(record):
    return (
        f"`{record['name']}`{'*' if record['developed_on'] else ''}",
        f"{record['norm'].capitalize()} {record['eps']}",
    )


def strength_row(record):
    theirs, ours, thorough = (run_of(record, name) for name in ("autoattack", "cascade", "thorough"))
    seeds = ", ".join(str(left(run)) for seed in SEEDS if (run := run_of(record, "cascade", seed)))
    alone = (only_broken_by(theirs, ours), only_broken_by(ours, theirs)) if theirs else ("", "")
    counts = record["n"], record["clean"].count("1"), left(theirs) if theirs else ""
    return *subject(record), *counts, seeds, *alone, left(thorough) if thorough else ""


def cost_row(record):
    runs = [run_of(record, name) for name in ("autoattack", "cascade", "thorough")]
    passes = [shown(run and run["passes"] / 1000) for run in runs]
    seconds = [shown(run and run["seconds"], "{:.1f}") for run in runs]
    return *subject(record), *passes, *seconds, *(shown(time_ratio(record, name)) for name in ("cascade", "thorough"))


def summary_row(title, records, name):
    both = [(run_of(r, "autoattack"), run_of(r, name)) for r in records if run_of(r, "autoattack") and run_of(r, name)]
    if not both:
        return None
    ratios = [ratio for record in records if (ratio := time_ratio(record, name))]
    return (
        title,
        TITLES[name],
        len(both),
        *(f"{sum(left(pair[side]) for pair in both):,}" for side in (0, 1)),
        sum(only_broken_by(theirs, ours) for theirs, ours in both),
        sum(only_broken_by(ours, theirs) for theirs, ours in both),
        spread([theirs["passes"] / ours["passes"] for theirs, ours in both]),
        spread(ratios),
    )


def spread(values):
    return f"{statistics.median(values):.0f} ({min(values):.0f} to {max(values):.0f})" if values else ""


def summary(records):
    """Over the first n test images alone, since a chosen set of images would skew it."""
    usual = [record for record in records if not record.get("chosen_images")]
    published = [record for record in usual if not record.get("own")]
    groups = {
        "Not developed on": [record for record in published if not record["developed_on"]],
        "Developed on": [record for record in published if record["developed_on"]],
        "All published": published,
        "Trained by rvbench": [record for record in usual if record.get("own")],
    }
    rows = [summary_row(title, group, name) for name in ("cascade", "thorough") for title, group in groups.items()]
    header = "Models", "Attack", "Cases", "AutoAttack leaves", "This attack leaves", "Only AutoAttack breaks"
    return table([*header, "Only this attack breaks", "Ratio of passes", "Ratio of times"], filter(None, rows), 2)


def rivals(records):
    complete = [record for record in records if all(run_of(record, name) for name in TITLES)]
    if not complete:
        return "No model has been run with all of them."
    runs = {name: [run_of(record, name) for record in complete] for name in TITLES}
    images = sum(record["n"] for record in complete)
    passes = {name: sum(run["passes"] for run in runs[name]) / images for name in TITLES}
    rows = [
        (TITLES[name], shown(passes[name]), *map(left, runs[name]), sum(map(left, runs[name])))
        for name in sorted(TITLES, key=passes.get)
    ]
    return table(["Attack", "Passes for each image", *(", ".join(subject(r)) for r in complete), "Total"], rows)


def remarks(records):
    lines = []
    for record in records:
        warnings = sorted({code for run in record["runs"].values() for code in run.get("warnings", ())})
        parts = [
            "The images are chosen ones, so the summary leaves them out." if record.get("chosen_images") else None,
            record["proven"],
            *(run["origin"] for run in record["runs"].values() if "origin" in run),
            f"`mora` leaves {left(run)} in {run['passes']:,} passes." if (run := run_of(record, "mora")) else None,
            f"Warnings: {', '.join(f'`{code}`' for code in warnings)}." if warnings else None,
        ]
        lines.append((*subject(record), record["source"] or "", " ".join(filter(None, parts))))
    return table(["Model", "Threat", "Published in", "Proven figures and remarks"], lines, 4)


def render(folder):
    records = read(folder)
    strength = "Model", "Threat", "n", "Clean", "AutoAttack", "`cascade`", "Only AutoAttack breaks"
    attack_names = "AutoAttack", "`cascade`", "thorough"
    costs = [f"{what}, {name}" for what in ("Thousand passes", "Seconds") for name in attack_names]
    machines = sorted({run["machine"] for record in records for run in record["runs"].values() if run["seconds"]})
    return TEMPLATE.read_text().format(
        version=attacks["cascade"].version,
        models=len({record["weights_sha256"] for record in records if not record.get("own")}),
        machines="; ".join(machines),
        summary=summary(records),
        strength=table([*strength, "Only `cascade` breaks", "Thorough"], map(strength_row, records), 2),
        cost=table(["Model", "Threat", *costs, "Ratio, `cascade`", "Ratio, thorough"], map(cost_row, records), 2),
        rivals=rivals(records),
        remarks=remarks(records),
    )
