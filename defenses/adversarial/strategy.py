"""The attack of LAS-AT, whose radius, step size and step count are drawn for each image."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rvbench.attacks.ascent import expected_loss, input_gradient
from rvbench.core.model import eval_mode, frozen
from rvbench.core.target import Target
from rvbench.core.threat import Threat, per_image
from rvbench.defenses.networks import network
from rvbench.defenses.networks.layers import Task


class AttackPlan(NamedTuple):
    """One value for each image. Lengths are fractions of eps."""

    radius: Tensor
    step_size: Tensor
    steps: Tensor


def planned_attack(model: nn.Module, x: Tensor, y: Tensor, threat: Threat, plan: AttackPlan) -> Tensor:
    radius, step_size = per_image(plan.radius * threat.eps), per_image(plan.step_size * threat.eps)
    low, high = (x - radius).clamp_(min=0), (x + radius).clamp_(max=1)
    points, objective = threat.random_point(x), expected_loss(Target(model), y)
    with eval_mode(model), frozen(model):
        for step in range(int(plan.steps.max())):
            rows = (plan.steps > step).nonzero().flatten()
            gradient, _ = input_gradient(objective, points[rows], rows)
            points[rows] = (points[rows] + step_size[rows] * gradient.sign()).clamp_(low[rows], high[rows])
    return points


class Strategy(nn.Module):
    """A softmax head over the `options` of each field of a plan. Without an `arch`, all are equally likely."""

    def __init__(self, options: Sequence[Sequence[float]], task: Task, arch: str | None) -> None:
        super().__init__()
        self.options, self.sizes = options, [len(values) for values in options]
        self.network = network(arch, replace(task, classes=sum(self.sizes))) if arch else None

    def forward(self, x: Tensor) -> tuple[AttackPlan, Tensor]:
        """A sampled plan and, for each image, its log-probability."""
        logits = self.network(x).float() if self.network else x.new_zeros(len(x), sum(self.sizes))
        fields, log_probability = [], x.new_zeros(len(x))
        for values, head in zip(self.options, logits.split(self.sizes, 1), strict=True):
            log_p = head.log_softmax(1)
            # The Gumbel-max trick: `multinomial` would raise on NaN before the trainer can report a divergence.
            chosen = (log_p.detach() - torch.empty_like(log_p).exponential_().log()).argmax(1)
            fields.append(x.new_tensor(values)[chosen])
            log_probability = log_probability + log_p.gather(1, chosen[:, None]).squeeze(1)
        return AttackPlan(*fields), log_probability

    def reinforce(self, log_probability: Tensor, reward: Tensor, lr: float) -> None:
        """One step of REINFORCE, by SGD without momentum, so that the weights are the only state."""
        (-reward * log_probability.mean()).backward()
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        torch.optim.SGD(self.parameters(), lr).step()
        self.zero_grad()
