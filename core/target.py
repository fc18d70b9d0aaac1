"""A model as attacks see it: plain logits, with every pass counted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from rvbench.core.errors import Finding, UserError
from rvbench.core.model import Guarded, as_logits, input_dtype, unmasked


@dataclass
class Ledger:
    """What an attack spent and noticed. Passes are counted per image."""

    forward: int = 0
    backward: int = 0
    warnings: dict[str, Finding] = field(default_factory=dict)
    notes: list[Finding] = field(default_factory=list)
    non_finite: Tensor | bool = False  # stays on the device, so that counting never waits for it
    on_pass: Callable[[int], object] | None = None

    @property
    def passes(self) -> int:
        return self.forward + self.backward

    def enter(self, forward: int, backward: int, non_finite: Tensor | bool) -> None:
        self.forward, self.backward = self.forward + forward, self.backward + backward
        self.non_finite = self.non_finite | non_finite
        if self.on_pass:
            self.on_pass(forward)


@dataclass
class Target:
    model: nn.Module
    num_classes: int = 0
    randomized: bool = False
    probabilities: bool = False  # the model returns probabilities, which attacks get as logarithms
    writes_input: bool = False  # the model may change its input in place, so it is given a copy
    batch_size: int = 256
    ledger: Ledger = field(default_factory=Ledger)
    memo: dict[str, Any] = field(default_factory=dict)  # costly things that depend on the model alone
    sigmoid: bool = False  # its `probabilities` are a single one, that of class 1
    gradient_fails: bool = False  # taking one raised an error in the inspection, which has warned of it
    rounding: float = 0.0  # how far a margin may be from the judge's, while float32 runs on the tensor cores
    masked: bool = False  # the model rules classes out with -inf, which attacks get as a low number
    company: Tensor | None = None  # clean images that fill up a smaller batch, for a model that uses its statistics
    pool: int = 0  # how many images are measured together, among them those that need no attack
    targeted: bool = False  # the labels are the classes to reach; only for an attack that `knows_goals`
    eight_bit: bool = False  # only points that 8 bits can hold count; likewise

    def __call__(self, x: Tensor) -> Tensor:
        """Logits (B, K) of one forward pass."""
        return self.through(self.model, x)

    def through(self, function: Callable[[Tensor], Any], x: Tensor) -> Tensor:
        """Logits from another route through the model, such as its surrogate, counted like any pass."""
        batch = self._filled(x)
        logits = as_logits(function(self._handed_over(batch)), len(batch))
        logits = logits if batch is x else logits[: len(x)]
        scores = self._as_logarithms(logits)
        if self.probabilities and function is not self.model:  # a surrogate may give logits all the same
            scores = torch.where(((logits < 0) | (logits > 1.001)).any(), logits, scores)
        return self.count(scores, x)

    def draws(self, x: Tensor, draws: int) -> Tensor:
        """Logits (draws, B, K) of independent draws; a single one for a deterministic model."""
        if not self.randomized:
            return self(x)[None]
        if self.company is None and (shared := getattr(self.model, "logit_draws", None)) is not None:
            return self.count(self._as_logarithms(shared(self._handed_over(x), draws).float()), x, draws)
        # Separate calls, because a model may make one random choice for a whole batch.
        return torch.stack([self(x) for _ in range(draws)])

    def guarded(self, x: Tensor, *, surrogate: bool = False) -> tuple[Tensor, Tensor]:
        """Logits and the detector's alarm, which rejects above 0. Without a detector it never does."""
        if not isinstance(self.model, Guarded):
            return self(x), x.new_full((len(x),), -torch.inf)
        route = self.model.guarded_surrogate if surrogate else self.model.guarded
        logits, alarm = route(self._handed_over(batch := self._filled(x)))
        if alarm.numel() != len(batch):
            raise UserError(f"guarded(x) returned an alarm of shape {tuple(alarm.shape)}. Return one for each image.")
        logits = self._as_logarithms(as_logits(logits, len(batch)).float())
        both = torch.cat([logits, alarm.float().reshape(-1, 1)], 1)
        both = self.count(both if batch is x else both[: len(x)], x)
        return both[:, :-1], both[:, -1]

    def count(self, output: Tensor, x: Tensor, passes: int = 1) -> Tensor:
        """Enter `output`, which took `passes` forward passes of each image in `x`, in the ledger."""
        output = unmasked(output) if self.masked else output
        self.ledger.enter(passes * len(x), 0, ~output.isfinite().all() & x.sum().isfinite())
        return self.count_backward(output, passes * len(x))

    def count_backward(self, output: Tensor, passes: int) -> Tensor:
        """Enter so many passes in the ledger whenever a gradient is taken through `output`."""
        ledger = self.ledger

        def enter(_: Tensor) -> None:
            ledger.backward += passes

        if output.requires_grad:
            output.register_hook(enter)
        return output

    def rows(self, draws: int = 1) -> int:
        """How many rows fit in memory with `draws` passes each."""
        return self.batch_size if draws == 1 or not self.randomized else max(1, 4 * self.batch_size // max(4, draws))

    def batches(self, count: int, draws: int = 1) -> Iterator[slice]:
        """Even slices of `count` rows that fit in memory with `draws` passes each."""
        parts = -(-count // self.rows(draws))
        return (slice(count * part // parts, count * (part + 1) // parts) for part in range(parts))

    def warn(self, code: str, message: str) -> None:
        """Store a reason to doubt the result. Each code is kept once."""
        self.ledger.warnings.setdefault(code, Finding(code, message))

    def note(self, code: str, message: str) -> None:
        """Store a remark on how the attack went about its work."""
        if Finding(code, message) not in self.ledger.notes:
            self.ledger.notes.append(Finding(code, message))

    def forget_choices(self) -> None:
        """What a search chose for its own images must not reach later ones, which may run on another worker."""
        if self.memo.get("has_choices"):
            self.memo.clear()

    @cached_property
    def dtype(self) -> torch.dtype:
        return input_dtype(self.model)

    def _filled(self, x: Tensor) -> Tensor:
        return x if self.company is None else torch.cat([x, self.company[len(x) : self.batch_size].to(x)])

    def _handed_over(self, x: Tensor) -> Tensor:
        return x.to(self.dtype, copy=self.writes_input)

    def _as_logarithms(self, scores: Tensor) -> Tensor:
        return as_logarithms(scores, self.probabilities, self.sigmoid)


def as_logarithms(scores: Tensor, probabilities: bool, sigmoid: bool) -> Tensor:
    if probabilities and sigmoid:
        scores = torch.stack([1 - scores[..., -1], scores[..., -1]], -1)
    # Below this floor the derivative of the logarithm overflows on its way back.
    return scores.clamp_min(1e-35).log() if probabilities else scores
