from dataclasses import replace
from functools import partial
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.attacks.pgd import PGD
from rvbench.core.errors import UserError
from rvbench.core.method import Profiles
from rvbench.defenses.adversarial.fat import FAST_STEP_SIZE
from rvbench.defenses.base import defenses
from rvbench.defenses.mae.detection import GuidedDetection
from rvbench.defenses.mae.evidence import evidence
from rvbench.defenses.mae.guide import Guide
from rvbench.defenses.mae.losses import contrastive_loss, reconstruction_loss
from rvbench.defenses.mae.model import (
    PROBE_MASK_RATIO,
    Decoder,
    Encoder,
    MaskedAdaptiveEnsemble,
    ProbedEnsemble,
    indicator,
    visible_patches,
)
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.networks.pretrained import PretrainedViT
from rvbench.defenses.networks.vit import Patches
from rvbench.defenses.training.data import augment
from rvbench.defenses.training.stage import Batch, Stage, TrainingContext
from rvbench.defenses.training.validation import accuracy
from rvbench.defenses.warm_start import WarmStart


@defenses.register("mae_ens")
class MaskedEnsembleDefense(WarmStart, GuidedDetection):
    """Two masked ViT encoders, for clean and for adversarial images, mixed by a detector's probability."""

    citation = "Lin, Lou, Yuan and Tzeng, CIKM 2024"
    replayable = True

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
    pretrain_target: Literal["guide", "classifier"] = "guide"  # what pre-training's examples attack
    two_views: bool = False  # pre-training attacks a second augmentation of each image
    one_pass: bool = False  # Eq. 3 takes its class at the random start, which saves a pass of the ensemble
    probe_every: int = 1  # the probe learns from every so many images of a batch
    adapt_epochs: int = 10  # on clean images and their labels; only from a pretrained ViT
    adapt_lr: float = 1.6e-3
    adapt_encoder: bool = True  # false fits only the probe and the decoder, which keeps a robust start as it is

    added_settings = (
        "frozen_encoders",
        "finetune_attack",
        "pretrain_target",
        "two_views",
        "adapt_epochs",
        "adapt_lr",
        "adapt_encoder",
        "one_pass",
        "probe_every",
    )
    profiles: ClassVar[Profiles] = {
        "quick": {"encoder_width": 48, "encoder_depth": 2, "decoder_width": 32, "decoder_depth": 1}
        | {"pretrain_epochs": 30, "pretrain_lr": 1.2e-2, "finetune_epochs": 10, "finetune_lr": 4e-2},
        "small": {"encoder_width": 64, "encoder_depth": 3, "decoder_width": 32, "decoder_depth": 1}
        | {"pretrain_epochs": 5, "pretrain_lr": 1e-2, "finetune_epochs": 2, "finetune_lr": 1e-2},
        "medium": {"batch_size": 64, "grid": 8, "heads": 3, "mlp_ratio": 4, "validate_after": 0.99}
        | {"guide_epochs": 20, "detector_width": 48, "detector_epochs": 10, "detector_lr": 2e-3}
        | {"detector_eps_range": True}
        | {"encoder_width": 192, "encoder_depth": 12, "decoder_width": 96, "decoder_depth": 2}
        | {"pretrain_target": "classifier", "pretrain_epochs": 4, "pretrain_lr": 1e-4, "finetune_epochs": 4},
        "paper": {"pretrain_target": "classifier"},
        "gpu": {"one_pass": True, "probe_every": 4},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_shares("pretrain_mask_ratio", "mask_ratio", "contrastive_weight")
        if not 0 < self.probe_every <= self.batch_size // 2:
            raise UserError("The setting probe_every must be between 1 and half of batch_size: the probe normalises.")

    def build(self, task: Task) -> nn.Module:
        patches, width = Patches(task, self.grid), self.encoder_width
        encoder_sizes = width, self.encoder_depth, self.heads, self.mlp_ratio, bool(self.pretrained)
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
            probe=nn.Sequential(nn.BatchNorm1d(width, affine=False), nn.Linear(width, task.classes))
            if self.pretrained or self.pretrain_target == "classifier"
            else None,
            mask_ratio=self.mask_ratio,
            adaptive=self.fusion == "adaptive",
        )

    def gains_from_cpu_bfloat16(self) -> bool:
        return self.encoder_width >= 192

    def start_from(self, vit: PretrainedViT, model: nn.Module) -> None:
        assert isinstance(model, MaskedAdaptiveEnsemble)
        vit.copy_to(model.normalize, model.clean_encoder.embedding, model.clean_encoder.blocks)

    def adaptation_loss(self, model: MaskedAdaptiveEnsemble, batch: Batch) -> Tensor:
        """The clean encoder and the probe learn the classes under masks, and the decoder learns to read the encoder."""
        assert model.probe
        patches = model.patches(model.normalize(batch.x))
        visible = visible_patches(len(patches), model.patches.count, PROBE_MASK_RATIO, patches.device)
        tokens = model.clean_encoder(patches, visible)
        # On the scale of Eq. 11, whose mean counts a patch that both masks hide as zero.
        error = functional.cross_entropy(model.probe(tokens.mean(1) * (1 - PROBE_MASK_RATIO**2)), batch.y)
        restored = model.decoder(model.decoder.input_sequence(tokens.detach(), visible))
        reconstruction = reconstruction_loss(restored, patches, indicator(visible, model.patches.count))
        batch.logged.update(probe_loss=error, reconstruction_loss=reconstruction)
        return error + reconstruction

    def pretraining_pairs(self, model: MaskedAdaptiveEnsemble, x: Tensor, y: Tensor) -> Tensor:
        attacked = ProbedEnsemble(model) if self.pretrain_target == "classifier" else model.guide
        return self.with_adversarial(attacked, x, y, one_pass=self.one_pass)

    def pretraining_step(self, model: MaskedAdaptiveEnsemble, batch: Batch) -> Tensor:
        """Eq. 8, plus the loss that keeps the probe up to date. No label's gradient reaches the encoders."""
        view = augment(batch.x, self.shift, self.flip) if self.two_views else batch.x
        adversarial = self.pretraining_pairs(model, view, batch.y)[len(view) :]
        loss = self.pretraining_loss(model, torch.cat([batch.x, adversarial]), batch.logged)
        if model.probe is None:
            return loss
        with torch.no_grad():
            half, rows = len(view) // 2, slice(None, None, self.probe_every)
            features = ProbedEnsemble(model).features(torch.cat([view[:half], adversarial[half:]])[rows])
        batch.logged["probe_loss"] = functional.cross_entropy(model.probe(features), batch.y[rows])
        return loss + batch.logged["probe_loss"]

    def pretraining_loss(self, model: MaskedAdaptiveEnsemble, pairs: Tensor, logged: dict[str, Tensor]) -> Tensor:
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
        logged.update(reconstruction_loss=(reconstruction[0] + reconstruction[1]) / 2, contrastive_loss=contrast)
        weight = self.contrastive_weight
        return (1 - weight) * (reconstruction[0] + reconstruction[1]) / 2 + weight * contrast

    def finetuning_loss(self, model: MaskedAdaptiveEnsemble, batch: Batch) -> Tensor:
        if self.finetune_attack == "least_likely":
            pairs = self.with_adversarial(model, batch.x, batch.y, one_pass=self.one_pass)
        else:
            pairs = torch.cat([batch.x, self.craft(PGD(steps=1, step_size=FAST_STEP_SIZE), model, batch.x, batch.y)])
        return functional.cross_entropy(model(pairs), batch.y.repeat(2))

    def stages(self, model: nn.Module, context: TrainingContext) -> list[Stage]:
        assert isinstance(model, MaskedAdaptiveEnsemble)
        encoders = [model.clean_encoder, model.adversarial_encoder]

        def report(classifier: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
            return evidence(model, classifier, self.pretraining_pairs(model, x, y), y, self.threat)

        # The detector learns nothing from the encoders, so it can be trained before them.
        return [
            *self.detection_stages(model.guide, model.detector),
            *([self._adaptation(model)] if self.pretrained else []),
            Stage(
                name="pre-training",
                trains=nn.ModuleList([*encoders, model.decoder, *filter(None, [model.probe])]),
                loss=partial(self.pretraining_step, model),
                epochs=self.pretrain_epochs,
                batch_size=self.batch_size,
                optimizer_config=self.optimizer_config(self.pretrain_lr, warmup=0.1),
                report=partial(report, ProbedEnsemble(model)) if model.probe else None,
                replayable=self.replayable,
            ),
            Stage(
                name="fine-tuning",
                trains=model.head if self.frozen_encoders else nn.ModuleList([*encoders, model.head]),
                loss=lambda batch: self.finetuning_loss(model, batch),
                epochs=self.finetune_epochs,
                batch_size=self.batch_size,
                optimizer_config=self.optimizer_config(self.finetune_lr, warmup=0.05),
                validate=accuracy(model),
                report=partial(report, model),
                replayable=self.replayable,
            ),
        ]

    def _adaptation(self, model: MaskedAdaptiveEnsemble) -> Stage:
        def share_at_the_end(batch: Batch) -> None:
            if (batch.epoch + 1, batch.step + 1) == (self.adapt_epochs, batch.steps):
                model.adversarial_encoder.load_state_dict(model.clean_encoder.state_dict())

        assert model.probe
        return Stage(
            name="adaptation",
            trains=nn.ModuleList([*[model.clean_encoder] * self.adapt_encoder, model.decoder, model.probe]),
            loss=partial(self.adaptation_loss, model),
            epochs=self.adapt_epochs,
            batch_size=self.batch_size,
            optimizer_config=replace(self.optimizer_config(self.adapt_lr, warmup=0.05), clip_norm=1.0),
            after_step=share_at_the_end,
        )
