"""A targeted goal for any attack. It is shown a model with two classes: the wanted one, and all the others."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rvbench.attacks.gradients.goals import lead_over_all
from rvbench.core.errors import UserError
from rvbench.core.model import Guarded, as_logits, unmasked
from rvbench.core.precision import true_float32
from rvbench.core.seeds import seeded
from rvbench.core.target import Ledger, Target, as_logarithms
from rvbench.data.images import Images
from rvbench.evaluation.judge import DRAWS


@torch.no_grad()
def wanted_classes(rule: str | int, target: Target, images: Images, device: torch.device, seed: int) -> Tensor:
    """A wrong class for each image, which is the same for every attack and radius."""
    if isinstance(rule, int):
        if rule >= target.num_classes:
            raise UserError(f"--target must be a class from 0 to {target.num_classes - 1}, but is {rule}.")
        return torch.full_like(images.labels, rule)
    with seeded("wanted classes", seed), true_float32(device):
        if rule == "random":
            return (images.labels + torch.randint(1, target.num_classes, (len(images),))) % target.num_classes
        target, classes = replace(target, ledger=Ledger()), []
        for rows in target.batches(len(images), DRAWS):
            x, y = images[rows]
            logits = target.draws(x.to(device), DRAWS).mean(0).cpu()
            classes.append(logits.scatter(1, y[:, None], torch.inf).argmin(1))
    return torch.cat(classes)


def two_class_problems(target: Target, wanted: Tensor) -> Iterator[tuple[Tensor, Target, Tensor]]:
    """For each wanted class: its rows, a target that is wrong exactly where that class wins, and their labels."""
    for goal in wanted.unique().tolist():
        rows = (wanted == goal).nonzero().flatten()
        model = (_GuardedTwoClasses if isinstance(target.model, Guarded) else _TwoClasses)(target, goal)
        shown = replace(target, model=model, num_classes=2, probabilities=False, sigmoid=False, memo={})
        yield rows, shown, torch.full_like(rows, int(goal == 0))


class _TwoClasses(nn.Module):
    """Class 0 stays first, so that a model with two classes is shown as it is."""

    def __init__(self, target: Target, wanted: int) -> None:
        super().__init__()
        self.model, self.wanted, self.training = target.model, wanted, False
        self.logarithms = partial(as_logarithms, probabilities=target.probabilities, sigmoid=target.sigmoid)

    def forward(self, x: Tensor) -> Tensor:
        return self._merged(as_logits(self.model(x), len(x)))

    @property
    def surrogate(self) -> Callable[[Tensor], Tensor] | None:
        """Like `logit_draws`, it is missing or None where the model's is."""
        route: Any = self.model.surrogate
        return None if route is None else lambda x: self._merged(as_logits(route(x), len(x)))

    @property
    def logit_draws(self) -> Callable[[Tensor, int], Tensor] | None:
        route: Any = self.model.logit_draws
        return None if route is None else lambda x, draws: self._merged(route(x, draws).float())

    def _merged(self, scores: Tensor) -> Tensor:
        """The others count as their highest."""
        logits = unmasked(self.logarithms(scores))
        wanted = logits[..., self.wanted]
        rest = wanted - lead_over_all(logits, torch.full_like(wanted, self.wanted, dtype=torch.long))
        return torch.stack([wanted, rest] if self.wanted == 0 else [rest, wanted], -1)


class _GuardedTwoClasses(_TwoClasses, Guarded):
    model: Guarded

    def guarded(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, alarm = self.model.guarded(x)
        return self._merged(as_logits(logits, len(x))), alarm

    def guarded_surrogate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, alarm = self.model.guarded_surrogate(x)
        return self._merged(as_logits(logits, len(x))), alarm
