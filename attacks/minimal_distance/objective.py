"""Whether points fool a model, and which way they should move."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rvbench.attacks.losses import margin, targeted_margin
from rvbench.core.devices import attempt
from rvbench.core.model import Guarded
from rvbench.core.target import Target


class Slope(NamedTuple):
    fooled: Tensor
    score: Tensor  # above 0 where the point seems to fool the model
    gradient: Tensor


@dataclass
class Objective:
    """A point fools the model if it is misclassified and accepted by more than rounding could undo."""

    target: Target
    safe_margin: Tensor
    safe_alarm: Tensor

    @classmethod
    def of(cls, target: Target, logits: Tensor, alarm: Tensor) -> "Objective":
        """Rounding is in proportion to the size of the model's outputs, of which these are samples."""
        share = max(1e-5, 4 * torch.finfo(target.dtype).eps)
        return cls(target, share * logits.abs().max(), share * alarm.nan_to_num(0, 0, 0).abs().max())

    @torch.no_grad()
    def fools(self, points: Tensor, y: Tensor) -> Tensor:
        return self.fooled_by(*self.target.guarded(points), y)

    @torch.enable_grad()
    def slope(self, points: Tensor, y: Tensor, rival: Tensor | None) -> Slope:
        """The score is the margin of the rival, or else of the best wrong class."""
        points = points.detach().requires_grad_()
        logits, alarm = self._smooth_outputs(points)
        score = (margin(logits, y) if rival is None else targeted_margin(logits, y, rival)) - self.safe_margin
        if isinstance(self.target.model, Guarded):
            calm = -alarm - self.safe_alarm
            score = score.clamp(max=0) + calm.clamp(max=0) + score.minimum(calm).clamp(min=0)
        fooled = self.fools(points.detach(), y) if self._has_surrogate else self.fooled_by(logits, alarm, y)
        return Slope(fooled, score.detach().to(points), _gradient(score, points))

    @torch.enable_grad()
    def rival_slopes(self, x: Tensor, y: Tensor, rivals: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each column of rivals, its margin and that margin's gradient, all from one forward pass."""
        x = x.detach().requires_grad_()
        logits, _ = self._smooth_outputs(x)
        scores = [targeted_margin(logits, y, rival) - self.safe_margin for rival in rivals.T]
        return [(score.detach().to(x), _gradient(score, x, again=True)) for score in scores]

    def has_gradient(self, x: Tensor, y: Tensor) -> bool:
        slope = attempt(lambda: self.slope(x, y, None))
        return slope is not None and bool(slope.gradient.any())

    @property
    def _has_surrogate(self) -> bool:
        model = self.target.model
        if isinstance(model, Guarded):
            return type(model).guarded_surrogate is not Guarded.guarded_surrogate
        return getattr(model, "surrogate", None) is not None

    def _smooth_outputs(self, points: Tensor) -> tuple[Tensor, Tensor]:
        if self._has_surrogate and not isinstance(self.target.model, Guarded):
            logits = self.target.through(self.target.model.surrogate, points)  # type: ignore[arg-type]
            return logits, torch.full_like(logits[:, 0], -torch.inf)
        return self.target.guarded(points, surrogate=True)

    def fooled_by(self, logits: Tensor, alarm: Tensor, y: Tensor) -> Tensor:
        return (margin(logits, y) > self.safe_margin) & (alarm <= -self.safe_alarm)


def _gradient(score: Tensor, points: Tensor, again: bool = False) -> Tensor:
    (gradient,) = torch.autograd.grad(score.sum(), points, retain_graph=again)
    return gradient.nan_to_num(0, 0, 0).contiguous()
