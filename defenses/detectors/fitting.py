"""Fits a detector and scores the held-out images that set its threshold."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rvbench.core.code_digest import code_digests
from rvbench.core.errors import UserError
from rvbench.core.fingerprint import tensor_digest
from rvbench.core.keys import digest
from rvbench.core.progress import say
from rvbench.core.seeds import seeded
from rvbench.defenses import recipes
from rvbench.defenses.base import Defense
from rvbench.defenses.detectors.base import Detector, GuardedClassifier, Scorer, TrainedDetector
from rvbench.defenses.detectors.features import in_batches
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split, hold_out
from rvbench.defenses.training.stage import Stage, TrainingContext
from rvbench.defenses.weight_files import read_weights, shipped_file


class ScorerTraining(Defense):
    """A trained detector as the trainer wants it: built from a task alone, without being handed a classifier."""

    classifies = False

    detector: TrainedDetector
    untrained: Callable[[Task], Scorer]

    def build(self, task: Task) -> nn.Module:
        return self.untrained(task)

    def stages(self, model: nn.Module, context: TrainingContext) -> list[Stage]:
        return self.detector.stages(model, context)


@dataclass(frozen=True, kw_only=True)
class DetectorRecipe(recipes.BaseRecipe[GuardedClassifier]):
    detector: Detector
    classifier: nn.Module  # frozen and in evaluation mode
    unseen: int  # images that the classifier's own training held out
    classifier_code: Sequence[Any] = ()  # what decides the answers of a plug-in classifier besides its weights

    @cached_property
    def key(self) -> str:
        changed = recipes.weight_settings(self.detector)
        changed.pop("false_positive_rate", None)  # the file holds the clean scores, so it serves every rate
        reads = self.detector.reads_classifier
        weights = self.classifier.state_dict().values()
        classifier = [tensor_digest(weights), self.unseen, *self.classifier_code] if reads else None
        method = "detector", self.name, self.detector.version, changed, *code_digests(self.detector)
        return digest(method, asdict(self.task), self.training_digest, classifier)[:16]

    @property
    def shipped_path(self) -> Path:
        return shipped_file(f"detectors/{self.cached_path.name}")

    def load(self, path: Path) -> GuardedClassifier:
        tensors, _ = read_weights(path)
        with seeded("load"):
            scorer = self.detector.scorer(self.task, self.classifier)
        for name, buffer in scorer.named_buffers():
            if name in tensors:
                owner, _, attribute = name.rpartition(".")
                setattr(scorer.get_submodule(owner), attribute, buffer.new_empty(tensors[name].shape))
        try:
            scorer.load_state_dict(tensors)
        except RuntimeError as error:
            raise UserError(f"{path} does not fit the detector {self.name}: {error}") from None
        guarded = GuardedClassifier(self.classifier, scorer, self.detector.false_positive_rate)
        return guarded.eval().requires_grad_(False)

    def make(self, device: torch.device) -> GuardedClassifier:
        detector, started = self.detector, time.perf_counter()
        self.say_why_not_cached(detector)
        classifier = copy.deepcopy(self.classifier).to(device)
        training, held_out = hold_out(self.training_images(), detector.validation_size)
        history: list[dict[str, Any]] = []
        if isinstance(detector, TrainedDetector):
            scorer, history = self._train(detector, classifier, device)
        else:
            say(f"Fitting {self.name} on {self.dataset}, profile {self.profile}.")
            with seeded("fit", detector.train_seed), torch.no_grad():
                scorer = detector.scorer(self.task, classifier).to(device).eval()
                detector.fit(scorer, classifier, _first(training, detector.train_size or None).to(device))
        held_out = _first(held_out, self.unseen if detector.reads_classifier else None).to(device)
        with seeded("calibration", detector.train_seed), torch.no_grad():
            _, scores = in_batches(partial(scorer, classifier), held_out)
        if not scores.isfinite().all():
            raise UserError(f"{self.name} gives non-finite scores on clean images. Fit it with other settings.")
        scorer.clean_scores = scores.float().sort().values
        seconds = round(time.perf_counter() - started, 1)
        description = {"detector": self.name, "settings": detector.settings(), "history": history, "seconds": seconds}
        self.write(scorer, description)
        return self.load(self.cached_path)

    def _train(
        self, detector: TrainedDetector, classifier: nn.Module, device: torch.device
    ) -> tuple[Scorer, list[dict[str, Any]]]:
        shared = {name: getattr(detector, name) for name in Defense.setting_names()}
        training = ScorerTraining(**shared, detector=detector, untrained=lambda task: detector.scorer(task, classifier))
        self.announce(self.trainer_of(training, device))
        trainer = self.trainer_of(training, device)
        scorer = trainer.train(self.name)
        assert isinstance(scorer, Scorer)
        return scorer, trainer.position.history


def _first(images: Split, count: int | None) -> Split:
    return Split(images.x[:count], images.y[:count])
