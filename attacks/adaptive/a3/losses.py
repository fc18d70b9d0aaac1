"""The losses that the search chooses from."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rvbench.attacks.losses import cross_entropy, dlr, logit_of, margin

LOSSES = ("ce", "l1", "hinge", "dlr", "logit_matching")


@dataclass(frozen=True)
class SearchedLoss:
    name: str = "hinge"
    softmax: bool = False  # works on probabilities instead of logits
    difference: bool = False  # a targeted loss also pushes down the class that is on top

    def __str__(self) -> str:
        return self.name + " on probabilities" * self.softmax + " with difference" * self.difference

    def __call__(self, logits: Tensor, y: Tensor, wanted: Tensor | None, reference: Tensor | None = None) -> Tensor:
        """For logit matching, `reference` holds typical logits of the wanted class, or else of the label."""
        outputs = logits.softmax(-1) if self.softmax else logits
        if self.name == "logit_matching":
            assert reference is not None
            distance = (outputs - (reference.softmax(-1) if self.softmax else reference)).square().sum(-1)
            return distance if wanted is None else -distance
        if wanted is None:
            return self._away_from(outputs, y)
        loss = self._towards(outputs, wanted)
        return loss + self._away_from(outputs, outputs.argmax(-1)) if self.difference else loss

    def _away_from(self, outputs: Tensor, classes: Tensor) -> Tensor:
        if self.name == "l1":
            return -logit_of(outputs, classes)
        return {"ce": cross_entropy, "hinge": margin, "dlr": dlr}[self.name](outputs, classes)

    def _towards(self, outputs: Tensor, wanted: Tensor) -> Tensor:
        if self.name != "dlr":
            return -self._away_from(outputs, wanted)
        top = outputs.topk(4).values
        return -margin(outputs, wanted) / (top[..., 0] - (top[..., 2] + top[..., 3]) / 2 + 1e-12)


def typical_logits(clean: Tensor, labels: Tensor, rows: Tensor, classes: Tensor) -> Tensor:
    """For each of `rows`, the clean logits of the first image of its entry in `classes`.

    Where no image has that class, the row's own logits stand in, with that class and its label exchanged.
    """
    found, donors = (classes[:, None] == labels).max(1)
    own, pairs = clean[rows], torch.stack([labels[rows], classes], 1)
    return torch.where(found[:, None], clean[donors], own.scatter(1, pairs, own.gather(1, pairs.flip(1))))
