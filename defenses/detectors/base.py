"""What a detector is."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from rvbench.core.errors import UserError
from rvbench.core.method import Method
from rvbench.core.model import Guarded
from rvbench.core.registry import Registry
from rvbench.defenses.base import Defense
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split


class Scorer(nn.Module):
    """What a detector has learnt, as parameters and buffers. Fitting may change a buffer's shape.

    The classifier is an argument and not a submodule, so that it is neither trained nor stored with the scorer.
    """

    randomized = False
    fixed_threshold: float | None = None  # replaces the calibrated one
    clean_scores: Tensor  # of the held-out images, in ascending order

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("clean_scores", torch.empty(0))

    def forward(self, classifier: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        """The classifier's logits (B, K), and a score (B,) that is higher the more suspicious an image is."""
        raise NotImplementedError

    def surrogate(self, classifier: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        """The same for an attack to search on: on the same scale, with a gradient, and cheap."""
        return self(classifier, x)


class Detector(Method):
    """A scorer and the way to fit it on clean training images."""

    reads_classifier: ClassVar[bool] = True  # false: one fit serves every classifier

    false_positive_rate: float = 0.05  # the share of held-out clean images that the threshold rejects
    train_seed: int = 0
    train_size: int = 0  # images to fit on; 0 is all but the held-out ones
    validation_size: int = 1000  # held-out images

    def __post_init__(self) -> None:
        self.require_positive("false_positive_rate", "validation_size")
        self.require_shares("false_positive_rate")

    def objection(self, classifier: nn.Module) -> str | None:
        """Why the method cannot guard this classifier, if it cannot."""
        return None

    def scorer(self, task: Task, classifier: nn.Module) -> Scorer:
        """The unfitted scorer."""
        raise NotImplementedError

    def fit(self, scorer: Any, classifier: nn.Module, images: Split) -> None:
        """Fill in the scorer. Gradients are off, and torch's global generator is seeded."""
        raise NotImplementedError


class TrainedDetector(Defense, Detector):
    """A detector fitted by gradient descent: in place of `fit`, the trainer runs its `stages` on the scorer."""

    def __post_init__(self) -> None:
        Defense.__post_init__(self)
        Detector.__post_init__(self)


class GuardedClassifier(Guarded):
    """A classifier behind a fitted scorer. The alarm is the score above the threshold, in clean standard deviations."""

    def __init__(self, classifier: nn.Module, scorer: Scorer, false_positive_rate: float) -> None:
        super().__init__()
        self.classifier, self.scorer = classifier, scorer
        self.randomized = scorer.randomized or is_randomized(classifier)
        calibrated = float(scorer.clean_scores[-threshold_rank(len(scorer.clean_scores), false_positive_rate)])
        self.threshold = calibrated if scorer.fixed_threshold is None else scorer.fixed_threshold
        self.spread = float(scorer.clean_scores.std()) or 1.0

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(x)

    def score(self, x: Tensor) -> Tensor:
        return self.scorer(self.classifier, x)[1]

    def guarded(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, score = self.scorer(self.classifier, x)
        return logits, (score - self.threshold) / self.spread

    def guarded_surrogate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, score = self.scorer.surrogate(self.classifier, x)
        if (stand_in := getattr(self.classifier, "surrogate", None)) is not None:
            logits = stand_in(x)
        return logits, (score - self.threshold) / self.spread

    def logit_draws(self, x: Tensor, draws: int) -> Tensor:
        """A scorer's noise never reaches the logits, so one pass of a deterministic classifier serves all draws."""
        if is_randomized(self.classifier):
            return torch.stack([self(x) for _ in range(draws)])
        return self(x).expand(draws, -1, -1)


def is_randomized(classifier: nn.Module) -> bool:
    return getattr(classifier, "randomized", False) is True


def threshold_rank(held_out: int, false_positive_rate: float) -> int:
    """The highest k for which a new clean image tops the k-th highest held-out score with at most that probability."""
    count = min(held_out, math.floor(round((held_out + 1) * false_positive_rate, 9)))
    if not count:
        raise UserError(
            f"A false-positive rate of {false_positive_rate:g} needs {math.ceil(1 / false_positive_rate) - 1} held-out "
            f"images, but there are {held_out}: validation_size, or a fifth of the training set if that is less. "
            "Raise false_positive_rate or hold out more."
        )
    return count


detectors: Registry[type[Detector]] = Registry("detector")
