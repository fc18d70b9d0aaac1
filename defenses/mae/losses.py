"""Eq. 7 to 9 of Lin et al., and the fusion of Eq. 11."""

import torch
from torch import Tensor
from torch.nn import functional

from rvbench.core.distributed import gathered


def _scores(representations: Tensor, temperature: float) -> Tensor:
    """Cosines over the temperature, in float32, with each point's own entry left out."""
    with torch.autocast(representations.device.type, enabled=False):
        unit = functional.normalize(representations.float(), dim=1)
        itself = torch.eye(len(unit), dtype=torch.bool, device=unit.device)
        return (unit @ unit.T / temperature).masked_fill(itself, -1e9)


def soft_nearest_neighbour_loss(representations: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Eq. 7 with the distance 1 - cos, whose constant cancels."""
    scores, labels = _scores(gathered(representations), temperature), gathered(labels)
    return (scores.logsumexp(1) - scores.masked_fill(labels[:, None] != labels, -1e9).logsumexp(1)).mean()


def contrastive_loss(clean: Tensor, adversarial: Tensor, temperature: float) -> Tensor:
    """Eq. 9: an image and its adversarial version are the positive pair."""
    clean, adversarial = gathered(clean), gathered(adversarial)
    partner = torch.arange(2 * len(clean), device=clean.device).roll(len(clean))
    return functional.cross_entropy(_scores(torch.cat([clean, adversarial]), temperature), partner)


def reconstruction_loss(predicted: Tensor, patches: Tensor, visible: Tensor) -> Tensor:
    """The mean squared error over hidden patches, as in MAE. `visible` is (B, M), 1 where the encoder saw a patch."""
    hidden = 1 - visible
    return ((predicted.float() - patches).square().mean(-1) * hidden).sum() / hidden.sum().clamp_min(1)


def fusion_weights(p_clean: Tensor, seen_clean: Tensor, seen_adversarial: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 11: the weight of each encoder at each patch, from p (B, 1) and the two visibility masks (B, M).

    A patch seen by one encoder gets p / p. Writing that as 1 is the same value, and stays right, with a finite
    gradient, when p underflows.
    """
    both = seen_clean * seen_adversarial
    return seen_clean - both * (1 - p_clean), seen_adversarial - both * p_clean
