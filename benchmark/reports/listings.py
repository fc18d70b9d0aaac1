"""The tables that the commands print, with a row for each record."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from rvbench.records.ranking import board_of
from rvbench.records.summaries import defense_label
from rvbench.reports.columns import duration, listing
from rvbench.reports.labels import Record, distinct_labels, model_heading, scale, scales, threat_label
from rvbench.reports.tables import Table, in_percent, pivot

Records = Sequence[Record]


def between(records: Records) -> str:
    if "sigma" in (first := records[0]):
        return (
            f" Every figure is that of the smoothed model, from {first['samples']:,} noisy draws an image, and an "
            f"abstention counts as a mistake. Each certificate is wrong with a chance of at most {first['alpha']:g}."
        )
    sentence = " On these images, the true robust accuracy lies between the certified figure and that of the attacks."
    return sentence * any("certified_accuracy" in record for record in records)


def runs(records: Records) -> Iterator[Table]:
    figure = "The share of images driven to the target class," if "target" in records[0] else "Accuracy"
    caption = f"{figure} with 95% intervals; seed {records[0]['seed']}.{between(records)}"
    figures = "clean %", "certified %", "robust %", "driven to target %"
    yield listing(caption, ["defense", "attack", "threat", "dataset", "profile", "n", *figures, "seconds"], records)
    yield from queries(records)
    if classes := by_class(records):
        headings = "defense", "attack", "threat", "class", "n", "clean %", "robust %", "remark"
        yield listing("Accuracy by class, with 95% intervals.", headings, classes)


def queries(records: Records) -> Iterator[Table]:
    if counted := [record for record in records if record.get("query_curve")]:
        caption = (
            "Success in % within so many queries, of the images that are right when clean. The median is that of the "
            "successes."
        )
        yield listing(caption, ["defense", "attack", "threat", "median queries", "by queries"], counted)


def by_class(records: Records) -> list[Record]:
    """Of each model and threat only the last record counts, which is the worst case of its attacks."""
    rows: list[Record] = []
    for run in {(defense_label(run), threat_label(run)): run for run in records if "per_class" in run}.values():
        whole = {name: value for name, value in run.items() if name != "per_class"}
        shared = {name: value for name, value in whole.items() if not name.startswith("certified")}
        lowest = min(part["robust_accuracy"] for part in run["per_class"])
        for part in run["per_class"]:
            figures = {name: value for name, value in part.items() if name != "name"}
            remark = "worst" if part["robust_accuracy"] == lowest else ""
            rows.append(shared | figures | {"class": part["name"], "remark": remark})
        rows.append(whole | {"class": "all classes", "remark": ""})
    return rows


def trainings(records: Records) -> Iterator[Table]:
    headings = "defense", "dataset", "profile", "n", "clean %", "seconds", "weights"
    yield listing("Test accuracy with 95% intervals.", headings, records)


def certificates(records: Records) -> Iterator[Table]:
    headings = "defense", "threat", "dataset", "n", "clean %", "certified %", "robust %", "abstains %", "seconds"
    yield listing(f"Accuracy with 95% intervals.{between(records)}", headings, records)


def distances(records: Records) -> Iterator[Table]:
    headings = "defense", "norm", "dataset", "n", "clean %", "median distance", "not found", "curve", "seconds"
    caption = "Distances to the nearest error found, with 95% intervals."
    yield listing(caption, headings, records)


def corruptions(records: Records) -> Iterator[Table]:
    """A record without a severity is the mean over them."""
    heading = model_heading(records)
    cells = (
        (
            {heading: defense_label(record), "corruption": record["corruption"]},
            str(record["severity"] or "all severities"),
            in_percent(record["accuracy"], None if record["severity"] else record["ci95"]),
        )
        for record in records
    )
    yield pivot(f"Accuracy in % by severity ({scale(records[0])}), with 95% intervals.", cells)


def detections(records: Records) -> Iterator[Table]:
    caption = (
        f"Detectors in front of {defense_label(records[0])} ({scale(records[0])}), with 95% intervals. Thresholds "
        "are set on held-out images, for 5% false positives unless a detector's name says otherwise. Detection counts "
        "the examples that fooled the classifier; wrong and accepted is a share of all attacked images."
    )
    figures = "balanced accuracy %", "AUROC", "detected %", "false positives %", "wrong and accepted %"
    yield listing(caption, ["detector", "threat", "attack", "knows detector", "fooled", *figures], records)


def plan(jobs: Records) -> Iterator[Table]:
    seconds = [job["estimated_seconds"] for job in jobs]
    caption = (
        f"Plan ({scales(jobs)}): {sum(job['jobs'] - job['jobs_done'] for job in jobs)} job(s) left, an estimated "
        f"{duration(sum(filter(None, seconds)))} for one worker on this device"
        f"{', besides those of unknown length' if None in seconds else ''}. "
        "Attacks are priced as if every image resisted."
    )
    yield listing(caption, ["job", "planned", "done", "estimate"], jobs)


def leaderboard(records: Records) -> Iterator[Table]:
    for _, board in groupby(records, board_of):
        rows = list(board)
        first, labels, names = rows[0], distinct_labels(rows), {name for row in rows for name in row["attacks"]}
        attacks = sorted(names, key=lambda name: (name != "fgsm", name != "pgd", name))
        caption = f"{first['dataset']} (images {first['images']}), n = {first['n']}, {threat_label(first)}. "
        caption += f"Accuracy in %, with 95% intervals.{between(rows)}"
        if not all(row["rank"] for row in rows):
            caption += " Rows without a rank have not faced cascade or autoattack on these images, directly and at"
            caption += " full strength, and may be far too high."
        shown = (
            {**row, "name": " = ".join([labels[row["model"]], *row["other_names"]])}
            | {"attacks": dict.fromkeys(attacks) | row["attacks"]}
            for row in rows
        )
        headings = "rank", "defense", "profile", "clean", "each attack", "worst case", "certified", "warnings"
        yield listing(caption, headings, shown)


def comparisons(records: Records) -> Iterator[Table]:
    for measure, alike in groupby(records, lambda record: record["measure"]):
        caption = "{first} minus {second}, in points, paired by image, with 95% intervals.".format_map(records[0])
        if measure == "transfer":
            caption += " The figures are the members' mean accuracy on each other's examples, so more means less"
            caption += " transfer."
        verdict = "less transfer" if measure == "transfer" else "more robust"
        figures = "clean difference", "both", "robust difference", verdict
        yield listing(caption, ["dataset", "profiles", "n", "threat", "attacks", *figures], alike)
