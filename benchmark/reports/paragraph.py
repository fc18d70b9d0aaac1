"""The paragraph in which a paper says how it measured robustness, in LaTeX, with the entries that it cites."""

import textwrap
import tomllib
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rvbench.records.summaries import WORST_CASE, attack_label, defense_label
from rvbench.reports.columns import CLEAN, DRIVEN, ROBUST
from rvbench.reports.labels import Record, threat_label
from rvbench.reports.latex import latex_text
from rvbench.reports.listings import Records
from rvbench.reports.remarks import latex_warnings


def paragraph(records: Records, details: Mapping[str, str]) -> str:
    """`details` has the version and settings of each attack, under its label."""
    papers = tomllib.loads(Path(__file__).with_name("references.toml").read_text(encoding="utf-8"))
    title = "rvbench: How Robust Is This Image Classifier Really?"
    cited = {"rvbench": {"title": title, "author": "{The rvbench authors}", "note": f"Version {version('rvbench')}"}}
    attacks = {}
    for run in (run for run in records if run["attack"] != WORST_CASE):
        own = {key: paper for key, paper in papers.items() if run["attack"].partition(":")[0] in paper["attacks"]}
        label, cited = attack_label(run), cited | own
        attacks[label] = latex_text(f"{label} ({details[label]})") + rf"~\cite{{{','.join(own)}}}" * bool(own)
    images = _listed(f"{run['n']:,} images of {run['dataset']} (seed {run['seed']})" for run in records)
    changed = (note["message"] for run in records for note in run["notes"] if note["code"] == "substituted")
    last = {(defense_label(run), threat_label(run)): run for run in records}
    sentences = [
        f"The threat was {_listed(map(threat_label, records))}, for pixel values in [0, 1].",
        "An image counts only if it withstood every attack." * (len(attacks) > 1),
        *dict.fromkeys(changed),
        *map(_figures, last.values()),
        "The intervals are Clopper and Pearson's, at 95%.",
    ]
    text = (
        rf"We attacked {latex_text(images)} with {_listed(attacks.values())}, using rvbench {version('rvbench')}"
        rf"~\cite{{rvbench}}. {latex_text(' '.join(filter(None, sentences)))}"
    )
    lines = textwrap.fill(text, 110, break_long_words=False, break_on_hyphens=False)
    return "\n\n".join([lines + latex_warnings(records), *(_entry(*each) for each in cited.items())])


def _figures(run: Record) -> str:
    found = f"the share driven to the target is {DRIVEN(run)}" if "target" in run else f"robust accuracy {ROBUST(run)}"
    return f"For {defense_label(run)} at {threat_label(run)}, in %, clean accuracy is {CLEAN(run)} and {found}."


def _listed(items: Iterable[str]) -> str:
    *first, last = dict.fromkeys(items)
    return f"{', '.join(first)} and {last}" if first else last


def _entry(key: str, paper: Mapping[str, Any]) -> str:
    fields = "".join(f"  {name} = {{{value}}},\n" for name, value in paper.items() if name != "attacks")
    return f"@{'inproceedings' if 'booktitle' in paper else 'misc'}{{{key},\n{fields}}}"
