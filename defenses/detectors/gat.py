import copy
from typing import ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.attacks.ascent import LossAndMargin, ascend
from rvbench.core.method import Profiles
from rvbench.core.model import frozen
from rvbench.defenses.detectors.base import Scorer, TrainedDetector, detectors
from rvbench.defenses.detectors.features import unless_single_network
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.optimizers import OptimizerConfig, OptimizerName, ScheduleName
from rvbench.defenses.training.stage import Stage, TrainingContext


class ClassScorer(Scorer):
    """A copy of the classifier for each class c, whose logit c says whether an image really is of that class."""

    def __init__(self, classifier: nn.Module, classes: int) -> None:
        super().__init__()
        self.networks = nn.ModuleList(copy.deepcopy(classifier) for _ in range(classes))

    def train(self, mode: bool = True) -> Self:
        """Batch norm keeps the classifier's statistics throughout."""
        return super().train(False)

    def belief(self, x: Tensor, claimed: Tensor) -> Tensor:
        """d_c(x) for each image's claimed class c. An image passes through that class's network alone."""
        beliefs = x.new_zeros(len(x))
        for label in claimed.unique().tolist():
            rows = (claimed == label).nonzero().flatten()
            beliefs = beliefs.index_copy(0, rows, self.networks[label](x[rows])[:, label].to(x.dtype))
        return beliefs

    def forward(self, classifier: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = classifier(x)
        return logits, -self.belief(x, logits.argmax(1))


def impostors(y: Tensor) -> tuple[Tensor, Tensor]:
    """For each class in the batch as many random rows of other classes as it has itself, and the class they claim."""
    rows, claimed = [], []
    for label in y.unique():
        others = (y != label).nonzero().flatten()
        rows.append(others[torch.randperm(len(others), device=y.device)[: len(y) - len(others)]])
        claimed.append(label.expand(len(rows[-1])))
    return torch.cat(rows), torch.cat(claimed)


@detectors.register("gat")
class GAT(TrainedDetector):
    """A network for each class, trained to tell its clean images from attacked images of the other classes."""

    citation = "Yin, Kolouri and Rohde, ICLR 2020"

    detector_epochs: int = 245  # 40,000 steps on CIFAR-10
    detector_batch_size: int = 300
    detector_optimizer: OptimizerName = "sgd"
    detector_lr: float = 1e-3
    detector_schedule: ScheduleName = "constant"
    detector_weight_decay: float = 2e-4
    attack_steps: int = 40
    attack_step_size: float = 1 / 16  # as a fraction of train_eps

    profiles: ClassVar[Profiles] = {
        "quick": {"detector_epochs": 6, "detector_optimizer": "adam", "detector_lr": 5e-3}
        | {"detector_schedule": "cosine", "attack_steps": 3, "attack_step_size": 0.5, "validate_after": 0.99},
        "small": {"detector_epochs": 3, "detector_optimizer": "adam", "detector_lr": 2e-3}
        | {"detector_schedule": "cosine", "attack_steps": 3, "attack_step_size": 0.5}
        | {"train_eps": 3 / 255},  # between the radii at which Lin et al. test it
        "fashion": {"train_eps": 0.1},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("attack_steps", "attack_step_size")

    def objection(self, classifier: nn.Module) -> str | None:
        return unless_single_network(classifier, "trains copies of")

    def scorer(self, task: Task, classifier: nn.Module) -> ClassScorer:
        return ClassScorer(classifier, task.classes)

    def forged(self, scorer: ClassScorer, x: Tensor, claimed: Tensor) -> Tensor:
        """Points near `x` that the claimed classes' networks believe most."""

        def objective(points: Tensor, rows: Tensor) -> LossAndMargin:
            belief = scorer.belief(points, claimed[rows])
            return LossAndMargin(belief, belief)

        with frozen(scorer):
            steps = [self.attack_step_size] * self.attack_steps
            return ascend(objective, self.threat.around(x), self.threat.random_point(x), steps)

    def losses(self, scorer: ClassScorer, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The logistic loss of each clean positive and each attacked negative, and whose network it belongs to."""
        rows, claimed = impostors(y)
        owners = torch.cat([y, claimed])
        beliefs = scorer.belief(torch.cat([x, self.forged(scorer, x[rows], claimed)]), owners)
        return functional.softplus(torch.cat([-beliefs[: len(y)], beliefs[len(y) :]])), owners

    def loss(self, scorer: ClassScorer, x: Tensor, y: Tensor) -> Tensor:
        """The sum of the networks' mean losses. They share no weights, so this trains each as if it were alone."""
        losses, owners = self.losses(scorer, x, y)
        return (losses / owners.bincount()[owners]).sum()

    def stages(self, model: nn.Module, context: TrainingContext) -> list[Stage]:
        assert isinstance(model, ClassScorer)
        optimizer_config = OptimizerConfig(
            optimizer=self.detector_optimizer,
            lr=self.detector_lr,
            weight_decay=self.detector_weight_decay,
            schedule=self.detector_schedule,
        )
        stage = Stage(
            name="detectors",
            trains=model,
            loss=lambda batch: self.loss(model, batch.x, batch.y),
            epochs=self.detector_epochs,
            batch_size=self.detector_batch_size,
            optimizer_config=optimizer_config,
            # Recorded only: the held-out images set the threshold, so they must not choose an epoch.
            validate=lambda x, y: self.losses(model, x, y)[0] < functional.softplus(x.new_zeros(())),
        )
        return [stage]
