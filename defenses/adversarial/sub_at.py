from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from rvbench.attacks.pgd import PGD
from rvbench.core.method import Profiles
from rvbench.core.progress import say
from rvbench.core.threat import Threat
from rvbench.defenses.adversarial.fat import FAST_STEP_SIZE, adversarial_loss
from rvbench.defenses.adversarial.pgd_at import AdversarialTraining
from rvbench.defenses.adversarial.subspace import Subspace, write_array
from rvbench.defenses.base import defenses
from rvbench.defenses.training.optimizers import OptimizerConfig
from rvbench.defenses.training.stage import Batch, Stage, TrainingContext


@defenses.register("sub_at")
class SubspaceTraining(AdversarialTraining):
    """Adversarial training repeated from its start, inside the subspace that its own early trajectory spans."""

    citation = "Li et al., CVPR 2022"

    epochs: int = 65  # these four, and the optimiser's settings, describe the trajectory
    attack_steps: int = 1
    attack_step_size: float = FAST_STEP_SIZE  # as a fraction of train_eps
    snapshots_per_epoch: int = 2
    dimensions: int = 80  # at most: t snapshots span t - 1
    subspace_epochs: int = 40
    subspace_lr: float = 1.0
    subspace_radius: float = 2.0  # of the second stage's one-step attack, as a multiple of train_eps

    profiles: ClassVar[Profiles] = {
        "quick": {"epochs": 30, "dimensions": 40, "subspace_epochs": 6, "subspace_radius": 1.0},
        "small": {
            "epochs": 10,
            "snapshots_per_epoch": 5,
            "dimensions": 32,
            "subspace_epochs": 2,
            "subspace_radius": 1.0,
        },
        "medium": {"epochs": 13, "snapshots_per_epoch": 3, "subspace_epochs": 2},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("attack_steps", "attack_step_size", "snapshots_per_epoch", "dimensions")

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        attack = PGD(steps=self.attack_steps, step_size=self.attack_step_size)
        return adversarial_loss(model, batch, attack, self.threat)

    def stages(self, model: nn.Module, context: TrainingContext) -> list[Stage]:
        snapshots = context.folder / "snapshots"
        return [self._trajectory(model, snapshots), self._retraining(model, snapshots, context.folder / "basis")]

    def _trajectory(self, model: nn.Module, snapshots: Path) -> Stage:
        def save(steps_done: int) -> None:
            # Named by step, so that an epoch repeated after an interruption replaces its own snapshots.
            write_array(snapshots / f"{steps_done:09}.npy", _joined(model.parameters()))

        def save_start(batch: Batch) -> None:
            if batch.epoch == batch.step == 0:
                save(0)

        def save_when_due(batch: Batch) -> None:
            if (batch.step + 1) * self.snapshots_per_epoch % batch.steps < self.snapshots_per_epoch:
                save(batch.epoch * batch.steps + batch.step + 1)

        stage = self.stage(model)
        return replace(stage, name="trajectory", keep_best=False, before_step=save_start, after_step=save_when_due)

    def _retraining(self, model: nn.Module, snapshots: Path, basis: Path) -> Stage:
        parameters = list(model.parameters())
        subspace = Subspace(basis, sum(weights.numel() for weights in parameters))
        attack, threat = PGD(steps=1, step_size=FAST_STEP_SIZE), Threat("linf", self.subspace_radius * self.train_eps)

        def fit_and_rewind() -> None:
            files = sorted(snapshots.glob("*.npy"))
            if (found := subspace.fit(files, self.dimensions)) < self.dimensions:
                say(f"The {len(files)} snapshots span only {found} of the {self.dimensions} dimensions asked for.")
            _spread(torch.from_numpy(np.load(files[0])), parameters)

        def project_gradient(_: Batch) -> None:
            gradients = [weights.grad for weights in parameters if weights.grad is not None]
            _spread(subspace.project(_joined(gradients)), gradients)

        return replace(
            self.stage(model),
            name="subspace",
            loss=lambda batch: adversarial_loss(model, batch, attack, threat),
            epochs=self.subspace_epochs,
            # Weight decay or Adam's scaling would leave the subspace; momentum and clipping do not.
            optimizer_config=OptimizerConfig(optimizer="sgd", lr=self.subspace_lr, clip_norm=self.clip_norm),
            setup=fit_and_rewind,
            before_step=project_gradient,
        )


def _joined(tensors: Iterable[Tensor]) -> Tensor:
    # torch's parameters_to_vector fails on channels-last weights.
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


@torch.no_grad()
def _spread(vector: Tensor, tensors: Sequence[Tensor]) -> None:
    for tensor, part in zip(tensors, vector.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))
