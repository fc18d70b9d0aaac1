from typing import ClassVar, Literal

from torch import Tensor, nn

from rvbench.core.method import Profiles
from rvbench.defenses.detectors.base import Scorer, TrainedDetector, detectors
from rvbench.defenses.mae.detection import WHITENED, GuidedDetection
from rvbench.defenses.mae.detector import ADVERSARIAL, CLEAN, DetectorNetwork
from rvbench.defenses.mae.guide import Guide
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.stage import Stage, TrainingContext


class GuidedScorer(Scorer):
    def __init__(self, guide: Guide, detector: DetectorNetwork, fixed_threshold: float | None) -> None:
        super().__init__()
        self.guide, self.detector, self.fixed_threshold = guide, detector, fixed_threshold

    def forward(self, classifier: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        verdict = self.detector(x, self.guide)
        return classifier(x), verdict[:, ADVERSARIAL] - verdict[:, CLEAN]


@detectors.register("mae_det")
class MaskedEnsembleDetector(GuidedDetection, TrainedDetector):
    """The detector of `mae_ens`: a ViT that reads an image and its guided-backpropagation map."""

    citation = "Lin, Lou, Yuan and Tzeng, CIKM 2024"
    reads_classifier = False

    threshold: Literal["calibrated", "own"] = "calibrated"  # for false_positive_rate, or at p = 0.5

    added_settings = ignored_by_weights = ("threshold",)
    profiles: ClassVar[Profiles] = {"small": WHITENED}

    def scorer(self, task: Task, classifier: nn.Module) -> GuidedScorer:
        fixed_threshold = 0.0 if self.threshold == "own" else None  # the score is the log-odds of 1 - p
        return GuidedScorer(Guide(task, self.guide_width), self.build_detector(task), fixed_threshold)

    def stages(self, model: nn.Module, context: TrainingContext) -> list[Stage]:
        assert isinstance(model, GuidedScorer)
        return self.detection_stages(model.guide, model.detector)
