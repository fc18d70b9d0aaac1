"""What `leaderboard` and `compare` print."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from rvbench.records.ranking import board_of
from rvbench.records.schema import Comparison, LeaderboardRow
from rvbench.records.summaries import defense_label
from rvbench.reports.radius_table import Entry, radius_table
from rvbench.reports.runs import BETWEEN, certified_label, has_certificates, threat_label
from rvbench.reports.tables import Table, percent

_UNRANKED = (
    " Rows without a rank have not faced cascade or autoattack directly and at its default settings, and may be far "
    "too high."
)


def leaderboard_tables(rows: Sequence[LeaderboardRow]) -> list[Table]:
    return [_board(list(board)) for _, board in groupby(rows, board_of)]


def paper_leaderboard_tables(rows: Sequence[LeaderboardRow]) -> list[Table]:
    """One for each set of images, with the worst case at each threat."""
    tables = []
    for _, group in groupby(rows, lambda row: board_of(row)[:3]):
        alike = list(group)
        if len({board_of(row) for row in alike}) == 1:
            tables.append(_board(alike))
            continue
        labels = {row["model"]: defense_label(row) for row in alike}
        namesakes, entries = Counter(labels.values()), []
        for row in alike:
            label = labels[row["model"]] + (f"@{row['model']}" if namesakes[labels[row["model"]]] > 1 else "")
            figure = percent(row["robust_accuracy"], row["ci95"])
            clean = percent(row["clean_accuracy"], row["clean_ci95"])
            entries.append(Entry(label, "worst case" if row["rank"] else "weak attacks only", row, figure, clean))
            entries += [Entry(label, "certified", row, certified_label(row), clean)] * has_certificates([row])
        caption = f"Accuracy in % on {row['dataset']} (images {row['images']}), n = {row['n']}, with 95% intervals."
        tables.append(radius_table(caption, entries))
    return tables


def flat_leaderboard(rows: Sequence[LeaderboardRow]) -> Table:
    """All boards in one table, for spreadsheets; each row names its images and threat."""
    attacks = _attack_columns(rows)
    header = ["dataset", "images", "n", "threat", "rank", "defense", "model", "profile", "clean", *attacks]
    lines = [
        [
            *(row["dataset"], row["images"], str(row["n"]), threat_label(row), str(row["rank"] or "")),
            *(defense_label(row), row["model"], row["profile"], percent(row["clean_accuracy"])),
            *(percent(row["attacks"][attack]) if attack in row["attacks"] else "" for attack in attacks),
            *map(percent, (row["robust_accuracy"], *row["ci95"])),
            _codes(row),
        ]
        for row in rows
    ]
    return Table("", [*header, "worst case", "low", "high", "warnings"], lines, rows)


def _attack_columns(rows: Sequence[LeaderboardRow]) -> list[str]:
    weakest_first = {"fgsm": 0, "pgd": 1}
    return sorted({attack for row in rows for attack in row["attacks"]}, key=lambda a: (weakest_first.get(a, 2), a))


def _codes(row: LeaderboardRow) -> str:
    return ", ".join(warning["code"] for warning in row["warnings"])


def _also(row: LeaderboardRow) -> str:
    return "".join(f" = {name}" for name in row["other_names"])


def _board(rows: list[LeaderboardRow]) -> Table:
    attacks, namesakes, first = _attack_columns(rows), Counter(map(defense_label, rows)), rows[0]
    proven = has_certificates(rows)
    lines = [
        [
            str(row["rank"] or ""),
            defense_label(row) + (f"@{row['model']}" if namesakes[defense_label(row)] > 1 else "") + _also(row),
            row["profile"],
            percent(row["clean_accuracy"], row["clean_ci95"]),
            *(percent(row["attacks"][attack]) if attack in row["attacks"] else "not run" for attack in attacks),
            percent(row["robust_accuracy"], row["ci95"]),
            *[certified_label(row)] * proven,
            _codes(row),
        ]
        for row in rows
    ]
    caption = (
        f"{first['dataset']} (images {first['images']}), n = {first['n']}, {threat_label(first)}. "
        f"Accuracy in %, with 95% intervals.{BETWEEN * proven}{'' if all(row['rank'] for row in rows) else _UNRANKED}"
    )
    header = ["rank", "defense", "profile", "clean", *attacks, "worst case", *["certified"] * proven, "warnings"]
    return Table(caption, header, lines, labels=2)


def comparison_table(records: Sequence[Comparison]) -> Table:
    """For records of one measure."""

    def verdict(record: Comparison) -> str:
        low, high = record["ci95"]
        return record["first"] if low > 0 else record["second"] if high < 0 else "undecided"

    rows = [
        [
            *(record["dataset"], str(record["n"]), threat_label(record), ", ".join(record["attacks"])),
            percent(record["clean_difference"], record["clean_ci95"]) if record["clean_ci95"] else "",
            " and ".join(map(percent, record["robust_accuracies"])),
            percent(record["difference"], record["ci95"]),
            verdict(record),
        ]
        for record in records
    ]
    first, is_transfer = records[0], all(record["measure"] == "transfer" for record in records)
    header = ["dataset", "n", "threat", "attacks", "clean difference", "robust %", "robust difference", "more robust"]
    caption = f"{first['first']} minus {first['second']}, in points, paired by image, with 95% intervals."
    if is_transfer:
        header[-1] = "less transfer"
        caption += " The figures are the members' mean accuracy on each other's examples, so more means less transfer."
    return Table(caption, header, rows, records, labels=4)


def paper_comparison_table(records: Sequence[Comparison]) -> Table:
    """For records of one measure and one set of images."""
    entries = []
    for record in records:
        attacks, names = ", ".join(record["attacks"]), (record["first"], record["second"])
        for name, robust, clean in zip(names, record["robust_accuracies"], record["clean_accuracies"], strict=True):
            entries.append(Entry(name, attacks, record, percent(robust), percent(clean)))
        gap = percent(record["difference"], record["ci95"])
        entries.append(
            Entry("Difference", attacks, record, gap, percent(record["clean_difference"], record["clean_ci95"]))
        )
    figure = "Accuracy" if record["measure"] == "robust" else "The members' accuracy on each other's examples"
    caption = f"{figure} in % on {record['dataset']}, n = {record['n']}. Differences are paired, with 95% intervals."
    return radius_table(caption, entries)
