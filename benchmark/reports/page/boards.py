"""The rankings of the leaderboard page: which one opens first, and which rows stay hidden until they are asked for."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import groupby, islice
from operator import itemgetter
from urllib.parse import urlencode

from rvbench.papers.results import Archive
from rvbench.records.ranking import board_of
from rvbench.records.schema import Json, RankedRow
from rvbench.records.summaries import attack_label, defense_label
from rvbench.reports.labels import threat_label
from rvbench.reports.page.models import ModelFacts
from rvbench.reports.page.standings import standings
from rvbench.reports.row_commands import RowCommands

ABLATION, HELPER = "ablation", "helper run"

_MOST_ELSEWHERE = 8


def page_boards(rows: Sequence[RankedRow], archive: Archive, facts: ModelFacts) -> list[Json]:
    """The rankings in the order of their importance: the one that ranks the most models comes first."""
    commands, groups = RowCommands(archive), [list(group) for _, group in groupby(rows, board_of)]
    for_detectors = _attacks_for_detectors(archive, commands.detections)
    extras = [_extras(group, commands.detectors, for_detectors) for group in groups]
    if sum(map(len, extras)) == len(rows):
        extras = [{} for _ in groups]
    boards = [_board(group, extra, commands, facts) for group, extra in zip(groups, extras, strict=True)]
    boards.sort(key=lambda board: (-len(board["ranked"]), -board["shown"], -len(board["rows"]), -board["n"]))
    _mark_lookalikes(boards)
    _point_elsewhere(boards)
    return boards


def _attacks_for_detectors(archive: Archive, detections: Sequence[Json]) -> set[tuple]:
    """A paper's figure may also test a detector, and it stores no detection."""
    jobs = [entry["job"] for entry in archive.entries.values() if entry["job"]["detector"]]
    return {(each["dataset"], each["defense"], each["eps"], each["attack"]) for each in [*detections, *jobs]}


def _extras(rows: Sequence[RankedRow], detectors: Collection[str], for_detectors: set[tuple]) -> dict[str, str]:
    """The kind of each hidden row, under its model's digest."""
    extras = {
        row["model"]: HELPER
        for row in rows
        if not row["rank"]
        and all(
            run["source"] in detectors or (run["dataset"], run["defense"], run["eps"], run["attack"]) in for_detectors
            for run in row["runs"]
        )
    }
    # A variant stays in view if it is all that the ranking has of its defense.
    plain = {
        (row["defense"], bool(row["rank"])) for row in rows if not row["defense_changes"] and row["model"] not in extras
    }
    return extras | {
        row["model"]: ABLATION
        for row in rows
        if row["defense_changes"] and plain & {(row["defense"], True), (row["defense"], bool(row["rank"]))}
    }


def _board(rows: list[RankedRow], extras: dict[str, str], commands: RowCommands, facts: ModelFacts) -> Json:
    first, namesakes = rows[0], Counter(map(defense_label, rows))
    shown = [row for row in rows if row["model"] not in extras]
    # Each view is named by the CSS class that shows it.
    views = {"if-main": standings(shown), "if-all": standings(rows)} if extras else {"": standings(rows)}
    for_page = [
        {**row, **facts(row), "commands": commands(row), "extra": extras.get(row["model"], "")}
        | {"label": defense_label(row) + (f"@{row['model']}" if namesakes[defense_label(row)] > 1 else "")}
        | {"runs": {attack_label(run): run for run in row["runs"]}}
        for row in rows
    ]
    address = {"dataset": first["dataset"], "threat": threat_label(first), "images": first["images"]}
    return {
        **address,
        "norm": first["norm"],
        "eps": first["eps"],
        "n": first["n"],
        "address": urlencode(address, safe="/", errors="backslashreplace"),
        "rows": for_page,
        "labels": {row["model"]: row["label"] for row in for_page},
        "shown": len(shown),
        "ranked": [row["label"] for row in for_page if row["rank"] and not row["extra"]],
        "views": views,
        "detectors": commands.detectors,
    }


def _mark_lookalikes(boards: Sequence[Json]) -> None:
    """Boards that differ only in which images they took must name their set."""
    title = itemgetter("dataset", "threat", "n")
    counts = Counter(map(title, boards))
    for board in boards:
        board["has_lookalike"] = counts[title(board)] > 1


def _point_elsewhere(boards: Sequence[Json]) -> None:
    """Each board gets the models that are ranked on its dataset, but only with other images or threats."""
    homes: dict[str, dict[str, Json]] = defaultdict(dict)
    for board in boards:
        for label in board["ranked"]:
            homes[board["dataset"]].setdefault(label, board)
    for board in boards:
        here = set(board["labels"].values())
        others = ((label, home["address"]) for label, home in homes[board["dataset"]].items() if label not in here)
        board["elsewhere"] = list(islice(others, _MOST_ELSEWHERE))
