"""Measurements on held-out images that show whether the masked ensemble's parts had anything to act on."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.core.threat import Threat
from rvbench.defenses.mae.model import PROBE_MASK_RATIO, MaskedAdaptiveEnsemble, visible_patches


def evidence(
    model: MaskedAdaptiveEnsemble, classifier: nn.Module, pairs: Tensor, y: Tensor, threat: Threat
) -> dict[str, Tensor]:
    """Values for each image, given clean images followed by the examples that pre-training makes of them."""
    x, adversarial = pairs.chunk(2)
    inputs = {"clean": x, "noisy": threat.random_point(x), "adversarial": adversarial}
    p_clean, p_adversarial = model.detected_clean(pairs).chunk(2)
    patches = model.patches(model.normalize(x))
    visible = visible_patches(len(x), model.patches.count, PROBE_MASK_RATIO, x.device)
    first, second = (encoder(patches, visible).mean(1) for encoder in (model.clean_encoder, model.adversarial_encoder))
    spread = (first - first.mean(0)).norm(dim=1).mean().clamp_min(1e-12)
    return {f"{name}_accuracy": classifier(each).argmax(1) == y for name, each in inputs.items()} | {
        "p_on_clean": p_clean,
        "p_on_adversarial": p_adversarial,
        "detection_accuracy": torch.cat([p_clean > 0.5, p_adversarial <= 0.5]),
        "encoder_cosine": functional.cosine_similarity(first, second),
        "encoder_distance": (first - second).norm(dim=1) / spread,
    }
