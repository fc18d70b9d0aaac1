"""What is known about each image so far."""

import torch
from torch import Tensor

from rvbench.attacks.cascade.views import View, plain_view, success_margin
from rvbench.attacks.fast_copy import fast_copy
from rvbench.attacks.losses import margin
from rvbench.core.target import Target
from rvbench.core.threat import Threat


class Board:
    """Each image's best point and its margin on the real, deterministic model."""

    def __init__(self, target: Target, x: Tensor, y: Tensor, threat: Threat, real: View | None = None) -> None:
        self.target, self.x, self.y, self.threat = target, x, y, threat
        self.real = real or plain_view(fast_copy(target, x))
        parts = list(target.batches(len(x)))
        with torch.no_grad():
            outputs = [self.real.forward(x[part], 1) for part in parts]
        self.clean_logits = torch.cat([outputs.logits[0] for outputs in outputs])
        self.unit = max(margin(self.clean_logits, y).abs().median().item(), 1e-30)
        # The judge recomputes each margin in another batch, so a success needs some room for rounding.
        self.enough = self.unit * max(1e-4, 4 * torch.finfo(target.dtype).eps)
        self.clean_margin = torch.cat(
            [success_margin(s, y[p], self.unit)[0] for s, p in zip(outputs, parts, strict=True)]
        ).float()
        self.point, self.margin = x.clone(), self.clean_margin.clone()

    def __len__(self) -> int:
        return len(self.x)

    @property
    def is_standing(self) -> Tensor:
        return ~(self.margin > self.enough)

    def standing(self) -> Tensor:
        return self.is_standing.nonzero().flatten()

    def is_saturated(self) -> bool:
        """Whether many images have the very same margin, as behind a one-hot output or a sharp softmax."""
        return len(self) < 8 or len(self.clean_margin.unique()) < 0.75 * len(self)

    def remaining(self) -> Tensor:
        """The margin still to go over the progress made: near 0 for an image that almost fell."""
        return (-self.margin).clamp_min(0) / (self.margin - self.clean_margin).clamp_min(1e-6 * self.unit)

    def nearest(self, count: int, within: float = torch.inf) -> Tensor:
        remaining = self.remaining()
        near = (self.is_standing & (remaining <= within)).nonzero().flatten()
        return near[remaining[near].argsort(stable=True)[:count]]

    @torch.no_grad()
    def measure(self, images: Tensor, points: Tensor) -> Tensor:
        return success_margin(self.real.forward(points, 1), self.y[images], self.unit)[0].float()

    def offer(self, images: Tensor, points: Tensor, margins: Tensor, view: View | None = None) -> None:
        """Keep the points that beat their image's best. An image may appear several times."""
        if view and view.error:
            doubtful = (margins > -view.error).nonzero().flatten()
            if len(doubtful):
                margins = margins.index_put((doubtful,), self.measure(images[doubtful], points[doubtful]))
        best = self.margin.scatter_reduce(0, images, margins.nan_to_num(-torch.inf), "amax")
        rows = torch.arange(len(images), device=images.device)
        winning = (margins == best[images]) & (margins > self.margin[images])
        winner = torch.full_like(self.y, -1).scatter_reduce(0, images[winning], rows[winning], "amax")
        self.point[winner >= 0], self.margin = points[winner[winner >= 0]], best
