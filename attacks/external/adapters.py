"""A target in the form that other libraries' attacks expect."""

import torch
from torch import Tensor, nn

from rvbench.core.target import Target

LIBRARY_NORMS = {"linf": "Linf", "l2": "L2"}


class MeanLogits(nn.Module):
    """Logits averaged over draws, whose gradient always exists and is never NaN.

    The model is no submodule, so a library cannot switch its mode.
    """

    def __init__(self, target: Target, draws: int, device: torch.device, least_classes: int = 2) -> None:
        super().__init__()
        self.target, self.draws, self.least_classes = target, draws, least_classes
        self.anchor = nn.Parameter(torch.empty(0, device=device))  # libraries read the device from a parameter

    def forward(self, x: Tensor) -> Tensor:
        x = x.nan_to_num(0.0)
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient.nan_to_num(0.0))
        parts = self.target.batches(len(x), self.draws)
        logits = torch.cat([self.target.draws(x[rows], self.draws).mean(0) for rows in parts]).float()
        if (missing := self.least_classes - logits.shape[1]) > 0:
            never_chosen = logits.detach().amin(1, keepdim=True) - 30
            logits = torch.cat([logits, never_chosen.expand(-1, missing)], 1)
        return logits + 0 * x.flatten(1)[:, :1]
