"""Optimisers and learning-rate schedules, as data."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

OptimizerName = Literal["sgd", "adam", "adamw"]
ScheduleName = Literal["constant", "cosine", "linear", "steps"]


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    optimizer: OptimizerName
    lr: float
    weight_decay: float = 0.0
    schedule: ScheduleName = "constant"
    warmup: float = 0.0  # share of the stage over which the rate rises from 0
    drops: tuple[float, ...] = (0.5, 0.75)  # where "steps" divides the rate by 10
    clip_norm: float = 0.0  # of the whole gradient; 0 is off

    def rate(self, progress: float) -> float:
        if progress < self.warmup:
            return self.lr * progress / self.warmup
        since_warmup = (progress - self.warmup) / (1 - self.warmup)
        factors = {
            "constant": 1.0,
            "cosine": (1 + math.cos(math.pi * since_warmup)) / 2,
            "linear": 1 - since_warmup,
            "steps": 0.1 ** sum(progress >= drop for drop in self.drops),
        }
        return self.lr * factors[self.schedule]

    def build(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        if self.optimizer == "sgd":
            # Not fused: that form fails when a parameter gets its first gradient later than the others.
            return torch.optim.SGD(parameters, self.lr, momentum=0.9, weight_decay=self.weight_decay)
        if self.optimizer == "adam":
            return torch.optim.Adam(parameters, self.lr, weight_decay=self.weight_decay, fused=True)
        groups: list[dict] = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, self.lr, fused=True)
