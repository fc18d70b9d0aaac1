"""Ensembles whose members train on each other's vulnerabilities."""

from dataclasses import replace
from functools import partial
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.attacks.ascent import LossAndMargin, search
from rvbench.attacks.pgd import PGD
from rvbench.core.method import Profiles
from rvbench.core.model import Ensemble, frozen
from rvbench.core.radius import parse_eps
from rvbench.core.seeds import seeded
from rvbench.core.threat import Threat
from rvbench.defenses.base import LossDefense, defenses
from rvbench.defenses.ensembles.vanilla import EnsembleDefense, classification_loss
from rvbench.defenses.networks.layers import Network
from rvbench.defenses.training.data import Split, augment
from rvbench.defenses.training.stage import Batch, Stage, TrainingContext


@defenses.register("dverge")
class DVERGE(EnsembleDefense):
    """An ensemble whose members learn to ignore the non-robust features of the others."""

    citation = "Yang et al., NeurIPS 2020"

    arch: str = "resnet20"
    weight_decay: float = 1e-4
    clean_epochs: int = 200  # of ordinary training, before the `epochs` on distilled images
    distill_eps: float = 0.07
    distill_steps: int = 10
    distill_step_size: float = 0.1  # as a fraction of distill_eps
    new_layer_every: Literal["epoch", "batch"] = "epoch"
    attack_steps: int = 0  # of PGD against each member, for adversarial training as well; 0 is none
    diversity_weight: float = 1.0

    profiles: ClassVar[Profiles] = {
        # A few epochs would visit only a few layers.
        "quick": {**LossDefense.profiles["quick"], "clean_epochs": 4, "epochs": 5}
        | {"distill_steps": 3, "distill_step_size": 1 / 3, "new_layer_every": "batch"},
        "small": {**LossDefense.profiles["small"], "clean_epochs": 3, "epochs": 2}
        | {"distill_steps": 3, "distill_step_size": 1 / 3, "new_layer_every": "batch"},
        "fashion": {"distill_eps": 0.1, "train_eps": 0.1},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("distill_steps", "distill_step_size")
        parse_eps(self.distill_eps, "linf")

    def layer(self, layers: int, batch: Batch) -> int:
        """One of the hidden `layers`, or `layers` itself for the logits. The same for all members."""
        with seeded("layer", self.train_seed, batch.epoch, batch.step if self.new_layer_every == "batch" else 0):
            return int(torch.randint(layers + 1, ()))

    def distill(self, member: nn.Module, x: Tensor, donors: Tensor, batch: Batch) -> Tensor:
        """Points near `x` in which `member` sees the features of `donors`. Its mode stays, as in the authors' code."""
        assert isinstance(member, Network)
        with torch.no_grad():
            hidden = member.layer_outputs(donors)
            layer = self.layer(len(hidden), batch)
            wanted = (hidden[layer] if layer < len(hidden) else member(donors)).float()

        def closeness(points: Tensor, rows: Tensor) -> LossAndMargin:
            features = member.layer_outputs(points)[layer] if layer < len(hidden) else member(points)
            distance = functional.mse_loss(features.float(), wanted, reduction="none").mean(
                tuple(range(1, wanted.ndim))
            )
            return LossAndMargin(-distance, -distance)  # never above 0, so every row takes every step

        ball, step_sizes = Threat("linf", self.distill_eps).around(x), [self.distill_step_size] * self.distill_steps
        with frozen(member):
            return search(closeness, ball, x, step_sizes, smoothing=1.0).point

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Of the clean stage."""
        assert isinstance(model, Ensemble)
        return self.members * classification_loss(model.member_logits(batch.x), batch.y)

    def diversity_loss(self, model: Ensemble, images: Split, batch: Batch) -> Tensor:
        donors, _ = images[torch.randint(len(images), batch.y.shape, device=batch.y.device)]
        donors = augment(donors, self.shift, self.flip)
        distilled = [self.distill(member, batch.x, donors, batch) for member in model.members]
        terms = []
        for index, member in enumerate(model.members):
            for x in distilled[:index] + distilled[index + 1 :]:
                terms.append(self.diversity_weight * functional.cross_entropy(member(x), batch.y))
            if self.attack_steps:
                x_adv = self.craft(PGD(steps=self.attack_steps), member, batch.x, batch.y)
                terms.append(functional.cross_entropy(member(x_adv), batch.y))
        return torch.stack(terms).sum()

    def stages(self, model: nn.Module, context: TrainingContext) -> list[Stage]:
        assert isinstance(model, Ensemble)
        stage = self.stage(model)
        return [
            replace(stage, name="clean", epochs=self.clean_epochs),
            replace(stage, name="diversify", loss=partial(self.diversity_loss, model, context.training)),
        ]
