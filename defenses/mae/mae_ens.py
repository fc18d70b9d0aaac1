from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.attacks.pgd import PGD
from rvbench.core.method import Profiles
from rvbench.defenses.adversarial.fat import FAST_STEP_SIZE
from rvbench.defenses.base import defenses
from rvbench.defenses.mae.detection import GuidedDetection
from rvbench.defenses.mae.guide import Guide
from rvbench.defenses.mae.losses import contrastive_loss, reconstruction_loss
from rvbench.defenses.mae.model import Decoder, Encoder, MaskedAdaptiveEnsemble, indicator, visible_patches
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.networks.vit import Patches
from rvbench.defenses.training.stage import Batch, Stage, TrainingContext
from rvbench.defenses.training.validation import accuracy


@defenses.register("mae_ens")
class MaskedEnsembleDefense(GuidedDetection):
    """Two masked ViT encoders, for clean and for adversarial images, mixed by a detector's probability."""

    citation = "Lin, Lou, Yuan and Tzeng, CIKM 2024"

    encoder_width: int = 384
    encoder_depth: int = 12
    decoder_width: int = 192
    decoder_depth: int = 8
    pretrain_epochs: int = 200
    pretrain_lr: float = 1e-4
    pretrain_mask_ratio: float = 0.75
    contrastive_weight: float = 0.35  # omega of Eq. 8
    finetune_epochs: int = 100
    finetune_lr: float = 1e-3
    mask_ratio: float = 0.45
    fusion: Literal["adaptive", "average"] = "adaptive"
    head: Literal["mlp", "linear"] = "mlp"
    frozen_encoders: bool = True  # false departs from the paper: fine-tuning trains them with the head
    finetune_attack: Literal["least_likely", "untargeted"] = "least_likely"  # Eq. 3, or the step of `fat`

    added_settings = ("frozen_encoders", "finetune_attack")
    profiles: ClassVar[Profiles] = {
        "quick": {"encoder_width": 48, "encoder_depth": 2, "decoder_width": 32, "decoder_depth": 1}
        | {"pretrain_epochs": 30, "pretrain_lr": 1.2e-2, "finetune_epochs": 10, "finetune_lr": 4e-2},
        "small": {"encoder_width": 64, "encoder_depth": 3, "decoder_width": 32, "decoder_depth": 1}
        | {"pretrain_epochs": 5, "pretrain_lr": 1e-2, "finetune_epochs": 2, "finetune_lr": 1e-2},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_shares("pretrain_mask_ratio", "mask_ratio", "contrastive_weight")

    def build(self, task: Task) -> nn.Module:
        patches, width = Patches(task, self.grid), self.encoder_width
        encoder_sizes = width, self.encoder_depth, self.heads, self.mlp_ratio
        # As in MAE's linear probe, frozen features are standardised before the head.
        head = nn.Sequential(nn.BatchNorm1d(width, affine=False))
        if self.head == "mlp":
            head.extend([nn.Linear(width, 256), nn.GELU()])
        head.append(nn.Linear(256 if self.head == "mlp" else width, task.classes))
        return MaskedAdaptiveEnsemble(
            task,
            patches,
            guide=Guide(task, self.guide_width),
            detector=self.build_detector(task),
            encoders=(Encoder(patches, *encoder_sizes), Encoder(patches, *encoder_sizes)),
            decoder=Decoder(patches, width, self.decoder_width, self.decoder_depth, self.heads, self.mlp_ratio),
            head=head,
            mask_ratio=self.mask_ratio,
            adaptive=self.fusion == "adaptive",
        )

    def pretraining_loss(self, model: MaskedAdaptiveEnsemble, pairs: Tensor) -> Tensor:
        """Eq. 8, for clean images followed by their adversarial versions. Each pair shares one mask."""
        patches = model.patches(model.normalize(pairs))
        visible = visible_patches(len(pairs) // 2, model.patches.count, self.pretrain_mask_ratio, pairs.device)
        reconstruction, pooled = [], []
        for encoder, inputs in zip((model.clean_encoder, model.adversarial_encoder), patches.chunk(2), strict=True):
            sequence = model.decoder.input_sequence(encoder(inputs, visible), visible)
            seen = indicator(visible, model.patches.count)
            reconstruction.append(reconstruction_loss(model.decoder(sequence), inputs, seen))
            pooled.append(sequence.mean(1))
        contrast = contrastive_loss(pooled[0], pooled[1], self.temperature)
        weight = self.contrastive_weight
        return (1 - weight) * (reconstruction[0] + reconstruction[1]) / 2 + weight * contrast

    def finetuning_loss(self, model: MaskedAdaptiveEnsemble, batch: Batch) -> Tensor:
        if self.finetune_attack == "least_likely":
            pairs = self.with_adversarial(model, batch.x, batch.y)
        else:
            pairs = torch.cat([batch.x, self.craft(PGD(steps=1, step_size=FAST_STEP_SIZE), model, batch.x, batch.y)])
        return functional.cross_entropy(model(pairs), batch.y.repeat(2))

    def stages(self, model: nn.Module, context: TrainingContext) -> list[Stage]:
        assert isinstance(model, MaskedAdaptiveEnsemble)
        encoders = [model.clean_encoder, model.adversarial_encoder]
        # The detector and the encoders share no weights and no loss, so training them in turn is training them jointly.
        return [
            *self.detection_stages(model.guide, model.detector),
            Stage(
                name="pre-training",
                trains=nn.ModuleList([*encoders, model.decoder]),
                loss=lambda batch: self.pretraining_loss(model, self.with_adversarial(model.guide, batch.x, batch.y)),
                epochs=self.pretrain_epochs,
                batch_size=self.batch_size,
                descent=self.descent(self.pretrain_lr, warmup=0.1),
            ),
            Stage(
                name="fine-tuning",
                trains=model.head if self.frozen_encoders else nn.ModuleList([*encoders, model.head]),
                loss=lambda batch: self.finetuning_loss(model, batch),
                epochs=self.finetune_epochs,
                batch_size=self.batch_size,
                descent=self.descent(self.finetune_lr, warmup=0.05),
                validate=accuracy(model),
            ),
        ]
