"""The settings and training of the guide and the detector, which `mae_ens` and `mae_det` share."""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.attacks.ll_fgsm import LeastLikelyFGSM
from rvbench.core.errors import UserError
from rvbench.core.method import Profiles
from rvbench.core.radius import parse_eps
from rvbench.core.threat import per_image
from rvbench.defenses.base import Defense
from rvbench.defenses.mae.detector import DetectorNetwork, MapInput, detection_labels
from rvbench.defenses.mae.guide import Guide
from rvbench.defenses.mae.losses import soft_nearest_neighbour_loss
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.optimizers import OptimizerConfig
from rvbench.defenses.training.stage import Stage
from rvbench.defenses.training.validation import accuracy

# Without both, a detector of natural images stays at chance against small radii.
WHITENED = {"whiten": True, "detector_eps": 1 / 255}


class GuidedDetection(Defense):
    batch_size: int = 512
    weight_decay: float = 0.05
    grid: int = 8  # patches along the longer side
    heads: int = 6
    mlp_ratio: int = 4
    temperature: float = 0.5
    printed_sign: bool = False  # Eq. 3 as printed; see the attack ll_fgsm
    guide_width: int = 32
    guide_epochs: int = 30
    guide_lr: float = 3e-3
    detector_width: int = 384
    detector_depth: int = 4
    detector_epochs: int = 100
    detector_lr: float = 1e-3  # like every rate here, for a batch of 256
    map_input: MapInput = "bias"
    snn_weight: float = 0.15  # lambda of Eq. 6
    whiten: bool = False  # the patches that the detector reads
    detector_eps: float = 0.0  # radius of the detector's training examples; 0 is train_eps
    detector_eps_range: bool = False  # each example's radius lies between detector_eps and train_eps instead

    added_settings: ClassVar[tuple[str, ...]] = ("whiten", "detector_eps", "detector_eps_range")
    profiles: ClassVar[Profiles] = {
        "quick": {"batch_size": 64, "grid": 4, "heads": 2, "mlp_ratio": 2}
        | {"guide_width": 8, "guide_epochs": 8, "guide_lr": 4e-2}
        | {"detector_width": 32, "detector_depth": 2, "detector_epochs": 6, "detector_lr": 1.2e-3},
        "small": {"batch_size": 128, "grid": 4, "heads": 2, "mlp_ratio": 2}
        | {"guide_width": 16, "guide_epochs": 3, "guide_lr": 1e-2}
        | {"detector_width": 32, "detector_depth": 2, "detector_epochs": 2},
        "medium": WHITENED,
        "paper": WHITENED | {"detector_eps_range": True},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = [name for name in self.setting_names() if name.endswith(("_width", "_depth"))]
        self.require_positive("grid", "heads", "mlp_ratio", "temperature", *sizes)
        self.require_shares("snn_weight")
        parse_eps(self.detector_eps, "linf")
        if self.batch_size < 2:
            raise UserError("The setting batch_size must be at least 2: the contrastive losses compare images.")

    def build_detector(self, task: Task) -> DetectorNetwork:
        return DetectorNetwork(
            task,
            grid=self.grid,
            width=self.detector_width,
            depth=self.detector_depth,
            heads=self.heads,
            mlp_ratio=self.mlp_ratio,
            map_input=self.map_input,
            whiten=self.whiten,
        )

    def optimizer_config(self, base_lr: float, warmup: float) -> OptimizerConfig:
        lr = base_lr * self.batch_size / 256
        return OptimizerConfig(
            optimizer="adamw", lr=lr, weight_decay=self.weight_decay, schedule="cosine", warmup=warmup
        )

    def with_adversarial(self, attacked: nn.Module, x: Tensor, y: Tensor, *, one_pass: bool = False) -> Tensor:
        """The batch followed by its least-likely one-step examples (Eq. 3)."""
        attack = LeastLikelyFGSM(printed_sign=self.printed_sign, one_pass=one_pass)
        return torch.cat([x, self.craft(attack, attacked, x, y)])

    def detector_pairs(self, guide: Guide, x: Tensor, y: Tensor) -> Tensor:
        if not self.detector_eps_range:
            return replace(self, train_eps=self.detector_eps or self.train_eps).with_adversarial(guide, x, y)
        # Log-uniform radii, because a detector that has met only faint perturbations lets strong ones pass.
        smallest = self.detector_eps / self.train_eps if self.detector_eps and self.train_eps else 1.0
        shares = per_image(smallest ** torch.rand(len(x), device=x.device))
        return torch.cat([x, x.lerp(self.with_adversarial(guide, x, y)[len(x) :], shares).clamp(0, 1)])

    def detector_loss(self, detector: DetectorNetwork, guide: Guide, pairs: Tensor) -> Tensor:
        """Eq. 6, for clean images followed by their adversarial versions."""
        representations, labels = detector.representation(pairs, guide), detection_labels(len(pairs) // 2, pairs.device)
        error = functional.cross_entropy(detector.head(representations), labels)
        entanglement = soft_nearest_neighbour_loss(representations, labels, self.temperature)
        return (1 - self.snn_weight) * error + self.snn_weight * entanglement

    def detection_stages(self, guide: Guide, detector: DetectorNetwork) -> list[Stage]:
        def detection_accuracy(x: Tensor, y: Tensor) -> Tensor:
            return detector(self.detector_pairs(guide, x, y), guide).argmax(1) == detection_labels(len(x), x.device)

        return [
            Stage(
                name="guide",
                trains=guide,
                loss=lambda batch: functional.cross_entropy(guide(batch.x), batch.y),
                epochs=self.guide_epochs,
                batch_size=self.batch_size,
                optimizer_config=self.optimizer_config(self.guide_lr, warmup=0.05),
                validate=accuracy(guide),
                replayable=self.replayable,
            ),
            Stage(
                name="detector",
                trains=detector,
                loss=lambda batch: self.detector_loss(detector, guide, self.detector_pairs(guide, batch.x, batch.y)),
                epochs=self.detector_epochs,
                batch_size=self.batch_size,
                optimizer_config=self.optimizer_config(self.detector_lr, warmup=0.05),
                validate=detection_accuracy,
                replayable=self.replayable,
            ),
        ]
