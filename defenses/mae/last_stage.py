"""Variants that differ from a defense only in its last stage of training start from its weights.

Every stage is seeded by its own name, so the result is the one that training from scratch would give.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import nn

from rvbench.defenses import recipes
from rvbench.defenses.base import Defense
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.trainer import Position, Trainer

# Not `head`: it changes the random draws behind all the initial weights.
LAST_STAGE_SETTINGS = {"mae_ens": ("mask_ratio", "fusion", "frozen_encoders", "finetune_attack")}


class LastStageTrainer(Trainer):
    def __init__(self, recipe: "LastStageRecipe", device: torch.device) -> None:
        folder = recipe.cached_path.with_suffix("")
        super().__init__(recipe.defense, recipe.task, recipe.training_images(), folder, device)
        self.base = recipe.base

    def train(self, label: str = "training") -> nn.Module:
        base, last = recipes.obtain(self.base, self.device), self.stages[-1]
        # The variant's last stage may train more than the base's did, and starts those parts from the base.
        finished_last = self.base.defense.stages(self.model, self.context)[-1].trains
        untrained = copy.deepcopy(finished_last.state_dict())
        self.model.load_state_dict(base.model.state_dict())
        finished_last.load_state_dict(untrained)
        history = [entry for entry in base.description["history"] if entry["stage"] != last.name]
        self.position = Position(stage=len(self.stages) - 1, history=history)
        return super().train(label)

    def estimate_seconds(self) -> float:
        self.stages = self.stages[-1:]
        return super().estimate_seconds()


@dataclass(frozen=True, kw_only=True)
class LastStageRecipe(recipes.Recipe):
    base: recipes.Recipe

    def with_images(self, training_images: Callable[[], Split]) -> Self:
        return replace(self, training_images=training_images, base=self.base.with_images(training_images))

    def trainer(self, device: torch.device) -> Trainer:
        return LastStageTrainer(self, device)


def sharing_stages(recipe: recipes.Recipe, usual: Defense) -> recipes.Recipe:
    """The same weights by the shortest way. `usual` is the defense as its profile has it."""
    restored = {name: getattr(usual, name) for name in LAST_STAGE_SETTINGS.get(recipe.name, ())}
    base = replace(recipe, defense=replace(recipe.defense, **restored))
    if base.defense == recipe.defense:
        return recipe
    return LastStageRecipe(base=base, **{field.name: getattr(recipe, field.name) for field in fields(recipe)})
