"""What a search is after, in terms of a model's outputs."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rvbench.attacks.losses import logit_of, margin, without_class
from rvbench.core.target import Target

ANY_CLASS = -1

# The temperature at which the rivals of a wanted class share the gradient, as shares of the gap and of their spread.
_OF_GAP, _OF_SPREAD = 0.25, 0.08


class Outputs(NamedTuple):
    """The search raises `scores` (D, B, K), from D draws or members. The `logits` and a detector's `alarm` decide."""

    scores: Tensor
    logits: Tensor
    alarm: Tensor | None = None
    barred: Tensor | None = None  # if the scores are those of branches: above 0 where the model takes another


@dataclass(frozen=True)
class Goal:
    """A wrong answer that is accepted. If `targeted`, the labels are the answers to get instead."""

    unit: float = 1.0  # a usual margin, which makes thresholds free of scale
    targeted: bool = False

    @classmethod
    def of(cls, target: Target, logits: Tensor, y: Tensor) -> "Goal":
        return cls(max(margin(logits, y).abs().median().item(), 1e-30), target.targeted)

    def margin(self, outputs: Outputs, y: Tensor) -> Tensor:
        """For each draw, a value that is above 0 where the goal is met."""
        margins, is_met = margin(outputs.logits, y), outputs.logits.argmax(-1) != y
        if self.targeted:
            margins, is_met = -margins, ~is_met
        margins = torch.where((margins == 0) & is_met, 0.01 * self.unit, margins)  # a tie that is won
        return margins if outputs.alarm is None else torch.minimum(margins, -self.unit * outputs.alarm)

    def leads(self, outputs: Outputs, y: Tensor, wanted: Tensor) -> Tensor:
        """For each draw or member, a value that rises as `wanted` gets ahead and as a detector gets quieter."""
        leads = lead_over_all(outputs.scores, y) if self.targeted else lead(outputs.scores, y, wanted)
        for obstacle in (outputs.alarm, outputs.barred):
            if obstacle is not None:  # a soft minimum works on whichever condition is further from being met
                leads = -self.unit / 4 * torch.logaddexp(-4 * leads / self.unit, 4 * obstacle)
        return leads

    def room(self, target: Target) -> float:
        """The margin that a success needs, since the judge computes it again in another batch."""
        return self.unit * max(1e-4, 4 * torch.finfo(target.dtype).eps) + target.rounding


def lead(scores: Tensor, y: Tensor, wanted: Tensor) -> Tensor:
    best_rival = without_class(scores.detach(), y).argmax(-1)
    return logit_of(scores, torch.where(wanted == ANY_CLASS, best_rival, wanted)) - logit_of(scores, y)


def lead_over_all(scores: Tensor, wanted: Tensor) -> Tensor:
    """The lead over the highest other class. All that are near it get a gradient, or a search would zigzag."""
    fixed, own = scores.detach(), logit_of(scores, wanted)
    others = without_class(fixed, wanted)
    highest = others.amax(-1)
    top = fixed.topk(min(3, fixed.shape[-1])).values  # only these, since other classes may be masked far below them
    spread = top[..., 0] - top[..., -1]
    temperature = _OF_GAP * (highest - own.detach()).abs() + _OF_SPREAD * spread
    weights = ((others - highest[..., None]) / temperature.clamp_min(1e-30)[..., None]).softmax(-1)
    return own - highest - (weights * (scores - fixed)).sum(-1)
