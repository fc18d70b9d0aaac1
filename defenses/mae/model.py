"""Two masked encoders bridged by the detector (Sec. 4.3)."""

import torch
from torch import Tensor, nn

from rvbench.defenses.mae.detector import CLEAN, DetectorNetwork
from rvbench.defenses.mae.guide import Guide
from rvbench.defenses.mae.losses import fusion_weights
from rvbench.defenses.networks.layers import Standardize, Task
from rvbench.defenses.networks.vit import LearnedEmbedding, PatchEmbedding, Patches, transformer

# Of the classifier before fine-tuning. It is fixed, so that all masking ratios can share one pre-training.
PROBE_MASK_RATIO = 0.45


def visible_patches(images: int, patches: int, mask_ratio: float, device: torch.device) -> Tensor:
    """For each image, the indices of the patches that a fresh mask leaves."""
    return torch.rand(images, patches, device=device).argsort(1)[:, : max(1, round(patches * (1 - mask_ratio)))]


def indicator(visible: Tensor, patches: int) -> Tensor:
    """Eq. 10: (B, M), 1 where a patch is visible."""
    return torch.zeros(len(visible), patches, device=visible.device).scatter_(1, visible, 1.0)


class Encoder(nn.Module):
    def __init__(self, patches: Patches, width: int, depth: int, heads: int, mlp_ratio: int, pretrained: bool) -> None:
        super().__init__()
        self.embedding = LearnedEmbedding(patches, width) if pretrained else PatchEmbedding(patches, width)
        self.blocks = transformer(width, depth, heads, mlp_ratio)

    def forward(self, patches: Tensor, visible: Tensor) -> Tensor:
        """Tokens of the visible patches. `visible` may hold several masks of the batch, one after another."""
        tokens = self.embedding(patches)
        image = torch.arange(len(visible), device=visible.device) % len(patches)
        chosen = tokens.flatten(0, 1).index_select(0, (visible + image[:, None] * tokens.shape[1]).flatten())
        chosen = chosen.unflatten(0, visible.shape)
        if isinstance(self.embedding, LearnedEmbedding):
            return self.blocks(self.embedding.with_class_token(chosen))[:, 1:]
        return self.blocks(chosen)


class Decoder(nn.Module):
    positions: Tensor

    def __init__(self, patches: Patches, inputs: int, width: int, depth: int, heads: int, mlp_ratio: int) -> None:
        super().__init__()
        self.mask_token = nn.Parameter(0.02 * torch.randn(inputs))
        self.entry = nn.Linear(inputs, width)
        self.register_buffer("positions", patches.positions(width), persistent=False)
        self.blocks = transformer(width, depth, heads, mlp_ratio)
        self.pixels = nn.Linear(width, patches.pixels)

    def input_sequence(self, tokens: Tensor, visible: Tensor) -> Tensor:
        """The encoded patches in their places, and the mask token in all others."""
        sequence = self.mask_token.to(tokens.dtype).expand(len(tokens), len(self.positions), -1)
        return sequence.scatter(1, visible[..., None].expand_as(tokens), tokens)

    def forward(self, sequence: Tensor) -> Tensor:
        return self.pixels(self.blocks(self.entry(sequence) + self.positions))


class MaskedAdaptiveEnsemble(nn.Module):
    """Draws two fresh masks at every call, in evaluation mode too. The decoder and the probe serve pre-training."""

    randomized = True

    def __init__(
        self,
        task: Task,
        patches: Patches,
        *,
        guide: Guide,
        detector: DetectorNetwork,
        encoders: tuple[Encoder, Encoder],
        decoder: Decoder,
        head: nn.Module,
        probe: nn.Module | None,
        mask_ratio: float,
        adaptive: bool,
    ) -> None:
        super().__init__()
        self.normalize, self.patches = Standardize(task.channels), patches
        self.guide, self.detector, self.decoder, self.head = guide, detector, decoder, head
        self.clean_encoder, self.adversarial_encoder = encoders
        self.probe = probe
        self.mask_ratio, self.adaptive = mask_ratio, adaptive

    def p_clean(self, x: Tensor) -> Tensor:
        return self.detected_clean(x) if self.adaptive else x.new_full((len(x),), 0.5)

    def detected_clean(self, x: Tensor) -> Tensor:
        return self.detector(x, self.guide).float().softmax(1)[:, CLEAN]

    def pooled(self, x: Tensor, visible: tuple[Tensor, Tensor], p_clean: Tensor | None = None) -> Tensor:
        """The mean of Eq. 11 over all patches, for one or more pairs of masks of the batch."""
        patches, count = self.patches(self.normalize(x)), self.patches.count
        p_clean = (self.p_clean(x) if p_clean is None else p_clean).repeat(len(visible[0]) // len(x))[:, None]
        weights = fusion_weights(p_clean, indicator(visible[0], count), indicator(visible[1], count))
        clean, adversarial = (
            (encoder(patches, seen) * weight.gather(1, seen)[..., None]).sum(1)
            for encoder, seen, weight in zip(
                (self.clean_encoder, self.adversarial_encoder), visible, weights, strict=True
            )
        )
        return (clean + adversarial) / count

    def logit_draws(self, x: Tensor, draws: int) -> Tensor:
        """The detector and the patch embeddings do not depend on the masks, so all draws share them."""
        first, second = visible_patches(2 * draws * len(x), self.patches.count, self.mask_ratio, x.device).chunk(2)
        return self.head(self.pooled(x, (first, second)).to(x.dtype)).unflatten(0, (draws, len(x)))

    def forward(self, x: Tensor) -> Tensor:
        return self.logit_draws(x, 1)[0]


class ProbedEnsemble(nn.Module):
    """The classifier as it stands before fine-tuning, with the probe in place of the head."""

    def __init__(self, model: MaskedAdaptiveEnsemble) -> None:
        super().__init__()
        assert model.probe
        self.model, self.probe = model, model.probe

    def features(self, x: Tensor) -> Tensor:
        first, second = visible_patches(2 * len(x), self.model.patches.count, PROBE_MASK_RATIO, x.device).chunk(2)
        return self.model.pooled(x, (first, second), self.model.detected_clean(x)).to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.probe(self.features(x))
