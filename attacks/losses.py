"""Per-image losses that attacks raise. Logits are (..., B, K), labels (B,), results (..., B)."""

from collections.abc import Callable

import torch
from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]


def logit_of(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(-1, classes.expand(logits.shape[:-1])[..., None]).squeeze(-1)


def without_class(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(-1, classes.expand(logits.shape[:-1])[..., None], -torch.inf)


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    return -logit_of(logits.log_softmax(-1), y)


def log_odds(logits: Tensor, y: Tensor) -> Tensor:
    """Of being wrong. Its gradient points as that of the cross-entropy does, but is not rounded away by confidence."""
    return without_class(logits, y).logsumexp(-1) - logit_of(logits, y)


def margin(logits: Tensor, y: Tensor) -> Tensor:
    """The best wrong logit minus the right one: above 0 means fooled."""
    return without_class(logits, y).max(-1).values - logit_of(logits, y)


def targeted_margin(logits: Tensor, y: Tensor, wanted: Tensor) -> Tensor:
    return logit_of(logits, wanted) - logit_of(logits, y)


def dlr(logits: Tensor, y: Tensor) -> Tensor:
    """The margin over the spread of the top three logits (Croce and Hein, 2020). Needs 3 classes."""
    top = logits.topk(3).values
    return margin(logits, y) / (top[..., 0] - top[..., 2] + 1e-12)


def rivals(logits: Tensor, y: Tensor, count: int) -> Tensor:
    """Up to `count` wrong classes of each image, the likeliest first: (B, count)."""
    return without_class(logits, y).topk(min(count, logits.shape[-1] - 1)).indices
