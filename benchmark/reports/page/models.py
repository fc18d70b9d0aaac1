"""What the store and the papers say about the model in a leaderboard row: its size, and its published figures."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rvbench.core.radius import format_eps
from rvbench.papers.experiment import Paper
from rvbench.papers.results import Results
from rvbench.records.schema import Json, RankedRow
from rvbench.records.summaries import gpus_of

CPU_PROFILES = ("quick", "small")

# A model for which one of these was changed may be of any size, whatever its profile.
_SIZE_SETTINGS = ("arch", "width", "depth")


@dataclass(frozen=True)
class Size:
    """In millions of parameters."""

    ours: float
    published: float
    source: str


class ModelFacts:
    def __init__(
        self, rows: Sequence[RankedRow], papers: Sequence[Paper], results: Sequence[Results], built_in: Collection[str]
    ) -> None:
        self.built_in = built_in
        self.published = _published(papers)
        counted = {key: size for each in results if not each.scale.settings for key, size in _counted(each).items()}
        self.sizes = {
            _network_key(row): size
            for row in rows
            if self._is_built_in(row) and not row["defense_changes"]
            if (size := counted.get((row["dataset"], row["profile"], row["defense"])))
        }

    def __call__(self, row: RankedRow) -> Json:
        settings, is_built_in = row["provenance"]["defense_settings"] or {}, self._is_built_in(row)
        training = row.get("training")
        is_resized = any(name.endswith(_SIZE_SETTINGS) for name in row["defense_changes"])
        is_plain = is_built_in and not row["defense_changes"]
        threat = (row["dataset"], row["defense"], row["norm"], row["eps"])
        return {
            "is_built_in": is_built_in,
            "is_small": is_built_in and row["profile"] not in ("gpu", "paper") and not is_resized,
            "fits_cpu": row["profile"] in CPU_PROFILES,
            "gpus": gpus_of(row["runs"]),
            "pretrained": settings.get("pretrained", ""),
            "network": training["architecture"] if training else "",
            "epochs": {name: value for name, value in settings.items() if name.endswith("epochs")},
            "train_eps": format_eps(training["train_eps"]) if training and training["train_eps"] else "",
            "parameters": training and training["parameters"],
            "size": self.sizes.get(_network_key(row)) if is_plain else None,
            "published": self.published.get(threat) if is_plain else None,
        }

    def _is_built_in(self, row: RankedRow) -> bool:
        return row["provenance"]["defense_settings"] is not None and row["defense"] in self.built_in


def _network_key(row: RankedRow) -> tuple:
    """Defenses that train the same network on the same data have the same number of parameters."""
    training = row.get("training") or {"architecture": ""}
    return row["dataset"], row["profile"], training["architecture"] or row["defense"]


def _counted(results: Results) -> dict[tuple, Size]:
    """The sizes that a paper gives, where ours have been counted too."""
    paper, sizes = results.paper, {}
    for exhibit in paper.exhibits.values():
        if exhibit.shared["kind"] != "size":
            continue
        published = {(cell.row, cell.column): value for cell, value in paper.published(exhibit).items()}
        for cell in exhibit.cells(results.scale):
            spec, theirs = cell.spec, published.get((cell.row, cell.column))
            if theirs and spec.figure == "parameters" and (parts := results.record(spec)):
                ours = sum(parts[part]["parameters"] for part in spec.parts) / 1e6
                source = f"{exhibit.name} of {paper.title}"
                sizes[spec.dataset, results.scale.profile, spec.defense] = Size(ours, theirs, source)
    return sizes


def _published(papers: Sequence[Paper]) -> dict[tuple, Json]:
    """For each dataset, defense and threat, the accuracy under each attack in the first table that gives it."""
    found: dict[tuple, Json] = {}
    for paper in papers:
        for exhibit in paper.exhibits.values():
            figures: dict[tuple, Json] = defaultdict(dict)
            for cell, value in paper.published(exhibit).items():
                if (spec := cell.spec).kind == "robust" and not spec.settings:
                    figures[spec.dataset, spec.defense, "linf", spec.eps][spec.attack] = value
            for key, attacks in figures.items():
                found.setdefault(key, {"source": f"{exhibit.name} of {paper.title}", "attacks": attacks})
    return found
