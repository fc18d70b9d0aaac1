from functools import partial
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from rvbench.attacks.losses import logit_of, without_class
from rvbench.core.errors import UserError
from rvbench.core.method import Profiles
from rvbench.defenses.detectors.base import Detector, Scorer, detectors, is_randomized
from rvbench.defenses.detectors.features import in_batches
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split


def unit_noise(kind: str, x: Tensor) -> Tensor:
    if kind == "gaussian":
        return torch.randn_like(x)
    uniform = torch.empty_like(x).uniform_(-1, 1)
    return uniform if kind == "uniform" else uniform.sign_()


class OddsScorer(Scorer):
    randomized = True
    mean: Tensor  # (predicted class, noise source, other class)
    deviation: Tensor

    def __init__(self, classes: int, sources: list[tuple[str, float]], draws: int) -> None:
        super().__init__()
        self.sources, self.draws = sources, draws
        self.register_buffer("mean", torch.zeros(classes, len(sources), classes))
        self.register_buffer("deviation", torch.ones(classes, len(sources), classes))

    def shifts(self, classifier: nn.Module, x: Tensor, *, mirrored: bool = False) -> tuple[Tensor, Tensor]:
        """Logits, and how far each source's noise moves each class's log-odds against the prediction: (B, E, K)."""
        logits, moved = classifier(x), []
        for kind, scale in self.sources:
            noises = (scale * unit_noise(kind, x) for _ in range(1 if mirrored else self.draws))
            noisy = (torch.cat([x + noise, x - noise]) if mirrored else x + noise for noise in noises)
            outputs = torch.cat([classifier(points.clamp(0, 1)) for points in noisy])
            change = outputs.unflatten(0, (-1, len(x))).mean(0) - logits
            moved.append(change - logit_of(change, logits.argmax(1))[:, None])
        return logits, torch.stack(moved, 1)

    def standardized(self, logits: Tensor, shifts: Tensor) -> Tensor:
        predicted = logits.argmax(1)
        return (shifts - self.mean[predicted]) / self.deviation[predicted]

    def forward(self, classifier: nn.Module, x: Tensor, *, mirrored: bool = False) -> tuple[Tensor, Tensor]:
        logits, shifts = self.shifts(classifier, x, mirrored=mirrored)
        return logits, without_class(self.standardized(logits, shifts).mean(1), logits.argmax(1)).amax(1)

    def surrogate(self, classifier: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        """One draw and its negative: the same expectation, without the first-order term that is most of the noise."""
        return self(classifier, x, mirrored=True)


@detectors.register("odds")
class Odds(Detector):
    """Flags an image when noise moves its logits towards another class unusually far."""

    citation = "Roth, Kilcher and Hofmann, ICML 2019"

    train_size: int = 10_000
    noise: Literal["mixed", "gaussian"] = "mixed"  # mixed: Gaussian, uniform and signs at 0.6, 1 and 1.6 of the scale
    noise_scale: float = 0.005
    noise_draws: int = 256  # for each source

    profiles: ClassVar[Profiles] = {
        "quick": {"train_size": 2000, "noise": "gaussian", "noise_scale": 0.01, "noise_draws": 4},
        "small": {"train_size": 5000, "noise": "gaussian", "noise_scale": 0.01, "noise_draws": 8},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("noise_scale", "noise_draws")

    def objection(self, classifier: nn.Module) -> str | None:
        if is_randomized(classifier) or hasattr(classifier, "surrogate"):
            return "it measures small changes in logits, which a randomised model or a hard vote does not show"
        return None

    def scorer(self, task: Task, classifier: nn.Module) -> OddsScorer:
        mixed = [(kind, size * self.noise_scale) for kind in ("gaussian", "uniform", "sign") for size in (0.6, 1, 1.6)]
        sources = mixed if self.noise == "mixed" else [("gaussian", self.noise_scale)]
        return OddsScorer(task.classes, sources, self.noise_draws)

    def fit(self, scorer: OddsScorer, classifier: nn.Module, images: Split) -> None:
        logits, shifts = in_batches(partial(scorer.shifts, classifier), images)
        for label in range(logits.shape[1]):
            group = shifts[logits.argmax(1) == label]
            if len(group) < 3:
                raise UserError(
                    f"odds needs 3 images predicted as each class, but class {label} has {len(group)} among "
                    f"{len(images)}. Raise odds.train_size, or train the classifier further."
                )
            scorer.mean[label], scorer.deviation[label] = group.mean(0), group.std(0).clamp_min(1e-8)
