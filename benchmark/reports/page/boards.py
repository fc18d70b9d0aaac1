"""The rankings of the leaderboard page: one for each dataset, threat and scale of model."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from urllib.parse import urlencode

from rvbench.papers.results import Archive
from rvbench.records.ranking import STRONG_ATTACKS, board_of
from rvbench.records.schema import Json, RankedRow
from rvbench.records.summaries import by_attack, defense_label
from rvbench.reports.labels import distinct_labels, threat_label
from rvbench.reports.page.commands import RowCommands
from rvbench.reports.page.models import ModelFacts
from rvbench.reports.page.standings import standings

ABLATION, HELPER = "ablation", "helper run"


def page_boards(rows: Sequence[RankedRow], archive: Archive, facts: ModelFacts) -> list[Json]:
    """The threat with the most ranked models comes first, and within a threat the most robust models."""
    commands = RowCommands(archive)
    jobs = [entry["job"] for entry in archive.entries.values() if entry["job"]["detector"]]
    tests = [*archive.detections, *jobs]  # a paper's figure may test a detector without storing a detection
    for_detectors = {(each["dataset"], each["defense"], each["eps"], each["attack"]) for each in tests}
    groups = [_one_row_each(group) for group in _by_scale(rows)]
    extras = [_extras(group, commands.detectors, for_detectors) for group in groups]
    if sum(map(len, extras)) == sum(map(len, groups)):
        extras = [{} for _ in groups]
    boards = [_board(group, extra, commands, facts) for group, extra in zip(groups, extras, strict=True)]
    alike: dict[tuple, list[Json]] = defaultdict(list)
    for board in sorted(boards, key=lambda board: board["best"], reverse=True):
        board["alike"] = alike[board["dataset"], board["threat"]]
        board["alike"].append(board)
    threats = sorted(alike.values(), key=lambda each: [-sum(one[key] for one in each) for key in ("ranked", "shown")])
    return [board for each in threats for board in each]


def _by_scale(rows: Sequence[RankedRow]) -> list[list[Json]]:
    """A profile says nothing about a user's own model, so that joins the trained models that share its images."""
    scales = {board_of(row): row["profile"] for row in rows if row["provenance"]["defense_settings"] is not None}
    groups = defaultdict(list)
    for row in rows:
        scale = scales.get(board_of(row), "") if row["provenance"]["defense_settings"] is None else row["profile"]
        groups[row["dataset"], row["norm"], row["eps"], scale].append({**row, "scale": scale})
    return list(groups.values())


def _one_row_each(rows: Sequence[Json]) -> list[Json]:
    """Only the rows on the best-covered images keep a rank. A model's other rows go into its first as `elsewhere`."""
    ranked = Counter(row["images"] for row in rows if row["rank"])
    main = max(rows, key=lambda row: (ranked[row["images"]], row["n"]))["images"]
    kept: list[Json] = []
    by_model: dict[tuple, list[Json]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: (row["images"] != main, not row["strong"], -row["n"])):
        namesakes = by_model[row["provenance"]["weights_sha256"], defense_label(row)]
        if first := next((each for each in namesakes if each["images"] != row["images"]), None):
            first["elsewhere"].append(row)
        else:
            is_apart = row["images"] != main
            kept.append(row | {"elsewhere": [], "is_apart": is_apart, "rank": None if is_apart else row["rank"]})
            namesakes.append(kept[-1])
    return kept


def _extras(rows: Sequence[Json], detectors: Collection[str], for_detectors: set[tuple]) -> dict[str, str]:
    """The kind of each hidden row, under its model's digest."""

    def is_for_detector(run: Mapping) -> bool:
        is_own_test = run["attack"] in STRONG_ATTACKS and not run["attack_changes"]
        is_shared = (run["dataset"], run["defense"], run["eps"], run["attack"]) in for_detectors
        return run["source"] in detectors or (is_shared and not is_own_test)

    extras = {
        row["model"]: HELPER
        for row in rows
        if all(is_for_detector(run) for each in (row, *row["elsewhere"]) for run in each["runs"])
    }
    # A variant stays in view if it is all that the ranking has of its defense.
    plain = {
        (row["defense"], bool(row["rank"])) for row in rows if not row["defense_changes"] and row["model"] not in extras
    }
    return extras | {
        row["model"]: ABLATION
        for row in rows
        if "view" in (row["provenance"]["defense_settings"] or {})
        or (row["defense_changes"] and plain & {(row["defense"], True), (row["defense"], bool(row["rank"]))})
    }


def _board(rows: list[Json], extras: dict[str, str], commands: RowCommands, facts: ModelFacts) -> Json:
    first, labels = rows[0], distinct_labels(rows)
    shown = [row for row in rows if row["model"] not in extras]
    weights = Counter((defense_label(row), row["provenance"]["weights_sha256"]) for row in rows)
    for_page = [
        {**row, **facts(row), "commands": commands(row), "extra": extras.get(row["model"], "")}
        | {"label": labels[row["model"]], "has_namesake": labels[row["model"]] != defense_label(row)}
        | {"shares_weights": weights[defense_label(row), row["provenance"]["weights_sha256"]] > 1}
        | {"by_attack": by_attack(row["runs"])}
        for row in rows
    ]
    address = {"dataset": first["dataset"], "threat": threat_label(first), "profile": first["scale"]}
    ranked = [row for row in shown if row["rank"]]
    return {
        **address,
        **{name: first[name] for name in ("norm", "eps", "n")},
        "address": urlencode(address, safe="/", errors="backslashreplace"),
        "rows": for_page,
        "labels": labels,
        "shown": len(shown),
        "ranked": len(ranked),
        "best": max(((row["robust_accuracy"], row["clean_accuracy"]) for row in ranked), default=(-1, 0)),
        # Each view is named by the CSS class that shows it.
        "views": {"if-main": standings(shown), "if-all": standings(rows)} if extras else {"": standings(rows)},
        "detectors": commands.detectors,
    }
