"""What the store and the papers say about the model in a leaderboard row."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from rvbench.papers.experiment import Paper, chosen_exhibits
from rvbench.records.schema import Json
from rvbench.records.summaries import gpus_of

# A model for which one of these was changed may be of any size, whatever its profile.
_SIZE_SETTINGS = ("arch", "width", "depth")


class ModelFacts:
    def __init__(self, papers: Sequence[Paper], built_in: Collection[str]) -> None:
        self.built_in = built_in
        self.sizes: dict[tuple, float] = {}  # in millions of parameters
        self.published: dict[tuple, Json] = {}  # the accuracy under each attack, in the first table that gives it
        for paper, exhibit in chosen_exhibits(papers, (), ()):
            figures: dict[tuple, Json] = defaultdict(dict)
            for cell, value in paper.published(exhibit).items():
                if (spec := cell.spec).kind == "size":
                    self.sizes[spec.dataset, spec.defense] = value
                elif spec.kind == "robust" and not spec.settings:
                    figures[spec.dataset, spec.defense, "linf", spec.eps][spec.attack] = value
            for key, attacks in figures.items():
                self.published.setdefault(key, {"source": f"{exhibit.name} of {paper.title}", "attacks": attacks})

    def __call__(self, row: Json) -> Json:
        settings, model = row["provenance"]["defense_settings"], (row["dataset"], row["defense"])
        is_built_in = settings is not None and row["defense"] in self.built_in
        is_resized = any(name.endswith(_SIZE_SETTINGS) for name in row["defense_changes"])
        is_plain = is_built_in and not row["defense_changes"]
        return {
            "is_built_in": is_built_in,
            "is_small": is_built_in and row["profile"] not in ("gpu", "paper") and not is_resized,
            "gpus": gpus_of(row["runs"]),
            "settings": settings or {},
            "training": row.get("training") or dict.fromkeys(("architecture", "parameters", "train_eps", "schedule")),
            "published_size": self.sizes.get(model) if is_plain else None,
            "published": self.published.get((*model, row["norm"], row["eps"])) if is_plain else None,
        }
