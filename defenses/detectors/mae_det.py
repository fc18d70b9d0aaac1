from torch import Tensor, nn

from rvbench.defenses.detectors.base import Scorer, TrainedDetector, detectors
from rvbench.defenses.mae.detection import GuidedDetection
from rvbench.defenses.mae.detector import ADVERSARIAL, CLEAN, DetectorNetwork
from rvbench.defenses.mae.guide import Guide
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.stage import Stage, TrainingContext


class GuidedScorer(Scorer):
    def __init__(self, guide: Guide, detector: DetectorNetwork) -> None:
        super().__init__()
        self.guide, self.detector = guide, detector

    def forward(self, classifier: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        verdict = self.detector(x, self.guide)
        return classifier(x), verdict[:, ADVERSARIAL] - verdict[:, CLEAN]


@detectors.register("mae_det")
class MaskedEnsembleDetector(GuidedDetection, TrainedDetector):
    """The detector of `mae_ens`: a ViT that reads an image and its guided-backpropagation map."""

    citation = "Lin, Lou, Yuan and Tzeng, CIKM 2024"
    reads_classifier = False

    def scorer(self, task: Task, classifier: nn.Module) -> GuidedScorer:
        return GuidedScorer(Guide(task, self.guide_width), self.build_detector(task))

    def stages(self, model: nn.Module, context: TrainingContext) -> list[Stage]:
        assert isinstance(model, GuidedScorer)
        return self.detection_stages(model.guide, model.detector)
