"""What is known about each image so far."""

import math

import torch
from torch import Tensor

from rvbench.attacks.best_points import BestPoints
from rvbench.attacks.gradients.fast_copy import fast_copy
from rvbench.attacks.gradients.views import View, plain_view, success_margin
from rvbench.attacks.losses import margin
from rvbench.core.target import Target
from rvbench.core.threat import Threat


class SearchState(BestPoints):
    """The best points on a deterministic model, and how near each image is to being broken.

    Margins are those of the `real` view. `unit` is a typical clean margin, which makes thresholds free of scale.
    """

    def __init__(self, target: Target, x: Tensor, y: Tensor, threat: Threat, real: View | None = None) -> None:
        super().__init__(target, x)
        self.target, self.x, self.y, self.threat = target, x, y, threat
        self.real = real or plain_view(fast_copy(target, x, safe_backward=False))
        parts = list(target.batches(len(x)))
        with torch.no_grad():
            outputs = [self.real.forward(x[part], 1) for part in parts]
        self.clean_logits = torch.cat([outputs.logits[0] for outputs in outputs])
        self.unit = max(margin(self.clean_logits, y).abs().median().item(), 1e-30)
        # The judge recomputes each margin in another batch, so a success needs some room for rounding.
        self.stop_above = self.unit * max(1e-4, 4 * torch.finfo(target.dtype).eps) + target.rounding
        self.clean_margin = torch.cat(
            [success_margin(s, y[p], self.unit)[0] for s, p in zip(outputs, parts, strict=True)]
        ).float()
        self.margins = self.clean_margin.clone()
        self.broken_by_transfer = 0  # images that were broken from another image's perturbation

    def __len__(self) -> int:
        return len(self.x)

    def is_saturated(self) -> bool:
        """Whether many images have the very same margin, as behind a one-hot output or a sharp softmax."""
        return len(self) < 8 or len(self.clean_margin.unique()) < 0.75 * len(self)

    def allow_for_batch_effects(self) -> None:
        """Ask for a wider margin where it depends on the rest of the batch, as under dynamic quantisation."""
        images = torch.arange(min(4, len(self) // 2), device=self.x.device)
        if len(images):
            shift = (self.measure(images, self.x[images]) - self.clean_margin[images]).abs().max().item()
            self.stop_above = max(self.stop_above, min(3 * shift, 0.1 * self.unit))

    def unbroken(self) -> Tensor:
        return self.active()

    def gains(self) -> Tensor:
        return (self.margins - self.clean_margin).nan_to_num(0.0, 0.0, 0.0)

    def sample(self, nearest: int, others: int) -> Tensor:
        """So many of the nearest active images, and so many drawn at random."""
        active = self.active()
        return torch.cat([self.nearest(nearest), active[torch.randperm(len(active))[:others]]]).unique()

    def remaining(self) -> Tensor:
        """The margin that is left, divided by the margin gained so far. It is near 0 for an image almost broken."""
        return (-self.margins).clamp_min(0) / (self.margins - self.clean_margin).clamp_min(1e-6 * self.unit)

    def share(self, share: float, least: int) -> int:
        """That share of the number of active images, or `least` if that is more."""
        return max(least, math.ceil(share * len(self.active())))

    def nearest(self, count: int, within: float = torch.inf) -> Tensor:
        remaining = self.remaining()
        near = (self.is_active & (remaining <= within)).nonzero().flatten()
        return near[remaining[near].argsort(stable=True)[:count]]

    @torch.no_grad()
    def measure(self, images: Tensor, points: Tensor) -> Tensor:
        return success_margin(self.real.forward(points, 1), self.y[images], self.unit)[0].float()

    def checked(self, images: Tensor, points: Tensor, margins: Tensor, view: View) -> Tensor:
        """Where `view` only approximates the model, the margins that may mean success are measured again."""
        if view.error and len(close := (margins > -view.error).nonzero().flatten()):
            return margins.index_put((close,), self.measure(images[close], points[close]))
        return margins
