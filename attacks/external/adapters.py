"""A target in the form that other libraries' attacks expect."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rvbench.core.norms import NORMS
from rvbench.core.target import Target
from rvbench.core.threat import Threat


def threat_arguments(threat: Threat) -> dict[str, Any]:
    return {"norm": NORMS[threat.norm].label, "eps": threat.eps}


def with_safe_gradient(logits_of: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Libraries crash on a missing gradient and are derailed by a NaN one, so both become zero."""

    def predict(x: Tensor) -> Tensor:
        if not (x.requires_grad and torch.is_grad_enabled()):
            return logits_of(x).float()
        entering = x.view_as(x)
        entering.register_hook(lambda gradient: gradient.nan_to_num(0.0).contiguous())
        return logits_of(entering).float() + 0 * entering.flatten(1)[:, :1]

    return predict


class MeanLogits(nn.Module):
    """A module that averages the logits over draws. Its gradient always exists and is never NaN.

    The model is no submodule, so a library cannot switch its mode.
    """

    def __init__(self, target: Target, draws: int, device: torch.device, least_classes: int = 2) -> None:
        super().__init__()
        self.target, self.draws, self.least_classes = target, draws, least_classes
        self.anchor = nn.Parameter(torch.empty(0, device=device))  # libraries read the device from a parameter

    def forward(self, x: Tensor) -> Tensor:
        return with_safe_gradient(self._mean_logits)(x.nan_to_num(0.0))

    def _mean_logits(self, x: Tensor) -> Tensor:
        parts = self.target.batches(len(x), self.draws)
        logits = torch.cat([self.target.draws(x[rows], self.draws).mean(0) for rows in parts]).float()
        if (missing := self.least_classes - logits.shape[1]) > 0:
            never_chosen = logits.detach().amin(1, keepdim=True) - 30
            logits = torch.cat([logits, never_chosen.expand(-1, missing)], 1)
        return logits
