"""Every column of the commands' tables: its heading, and how a record fills it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from tqdm import tqdm

from rvbench.core.radius import format_eps
from rvbench.records.summaries import attack_label, defense_label
from rvbench.reports.labels import Record, detector_label, model_heading, profiles_label, threat_label
from rvbench.reports.tables import Cell, Table, in_percent, number, percent

Column = Callable[[Record], Cell | Mapping[str, Cell]]  # a mapping fills several columns, under its own headings


def listing(caption: str, headings: Sequence[str], records: Iterable[Record]) -> Table:
    """A row for each record. A heading that is not in COLUMNS names a field, which is shown as it is."""
    rows, records = [], list(records)
    renamed = {"defense": model_heading(records)}
    for record in records:
        row: dict[str, Cell] = {}
        for heading in headings:
            cell = COLUMNS[heading](record) if heading in COLUMNS else str(record[heading] or "")
            row |= cell if isinstance(cell, Mapping) else {heading: cell}
        rows.append({renamed.get(heading, heading): cell for heading, cell in row.items()})
    return Table.of(caption, rows)


def share(name: str, interval: str = "ci95") -> Callable[[Record], Cell]:
    def cell(record: Record) -> Cell:
        if name not in record:
            return ""
        return "not run" if record[name] is None else in_percent(record[name], record[interval])

    return cell


def detected(name: str) -> Callable[[Record], Cell]:
    def cell(record: Record) -> Cell:
        value, interval = record[name], record[f"{name}_ci95"]
        if value is None:
            return "no successful examples" if record["n_attacked"] else "no image is right when clean"
        return number(value, interval, ".3f") if name == "auroc" else in_percent(value, interval)

    return cell


def duration(seconds: float | None) -> str:
    return "unknown" if seconds is None else tqdm.format_interval(max(1, seconds) if seconds else 0)


def _seconds(record: Record) -> str:
    if "weights" in record:
        return "already trained" if record["cached"] else f"{record['seconds']:.0f}"
    return f"{record['seconds']:.1f}" + " (cached)" * record["cached"]


def _median(record: Record) -> Cell:
    median, *interval = (math.inf if each is None else each for each in (record["median"], *record["median_ci95"]))
    return number(median, interval, ".4g")


def _better(record: Record) -> str:
    low, high = record["ci95"]
    return record["first"] if low > 0 else record["second"] if high < 0 else "undecided"


CLEAN, ROBUST = share("clean_accuracy", "clean_ci95"), share("robust_accuracy")
CERTIFIED, DRIVEN = share("certified_accuracy", "certified_ci95"), share("success_rate", "success_ci95")

COLUMNS: Mapping[str, Column] = {
    "defense": defense_label,
    "profile": lambda record: "" if record.get("own_model") else record["profile"],
    "attack": attack_label,
    "threat": threat_label,
    "clean %": CLEAN,
    "certified %": CERTIFIED,
    "robust %": ROBUST,
    "driven to target %": DRIVEN,
    "abstains %": lambda record: in_percent(record["abstention_rate"]) if "sigma" in record else "",
    "seconds": _seconds,
    "warnings": lambda record: ", ".join(warning["code"] for warning in record["warnings"]),
    # A dry run
    "planned": lambda job: {
        "defense": job["defense"],
        "attack": job["attack"] or "",
        "threat": (job["norm"] or "") if job["eps"] is None else threat_label(job),
    },
    "done": lambda job: f"{job['jobs_done']} of {job['jobs']}",
    "estimate": lambda job: duration(job["estimated_seconds"]),
    # Black boxes
    "median queries": lambda record: f"{record['median_queries']:.10g}" if record.get("median_queries") else "",
    "by queries": lambda record: {
        f"{each['queries']:,}": in_percent(each["success_rate"]) for each in record["query_curve"]
    },
    # Distances
    "median distance": _median,
    "not found": lambda record: number(record["distance"].count(None), None, "d"),
    "curve": lambda record: {f"robust % at {format_eps(point['eps'])}": ROBUST(point) for point in record["curve"]},
    # Detectors
    "detector": detector_label,
    "knows detector": lambda record: "yes" if record["aware"] else "no",
    "fooled": lambda record: f"{record['n_successful']} of {record['n_attacked']}",
    "balanced accuracy %": detected("balanced_accuracy"),
    "AUROC": detected("auroc"),
    "detected %": detected("detection_rate"),
    "false positives %": detected("false_positive_rate"),
    "wrong and accepted %": detected("evasion_rate"),
    # The leaderboard
    "clean": CLEAN,
    "each attack": lambda row: {
        attack: "not run" if value is None else in_percent(value) for attack, value in row["attacks"].items()
    },
    "worst case": ROBUST,
    "certified": CERTIFIED,
    # Comparisons
    "attacks": lambda record: ", ".join(record["attacks"]),
    "profiles": lambda record: {"profile": profiles_label(record)},
    "clean difference": share("clean_difference", "clean_ci95"),
    "both": lambda record: {"robust %": " and ".join(map(percent, record["robust_accuracies"]))},
    "robust difference": share("difference"),
    "more robust": _better,
    "less transfer": _better,
}
