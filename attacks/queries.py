"""A model behind a counter. rvbench, and not the attack, counts each image's queries and notices its first success."""

from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from rvbench.attacks.base import Attack
from rvbench.core.errors import UserError
from rvbench.core.model import Guarded
from rvbench.core.target import Ledger, Target
from rvbench.core.threat import Threat


class Oracle:
    """An image is open until its budget is spent, or a query within the threat gets a wrong and accepted answer."""

    def __init__(self, target: Target, x: Tensor, y: Tensor, threat: Threat, budget: int) -> None:
        self.target, self.x, self.y, self.threat, self.budget = target, x, y, threat, budget
        self.points, self.spent = x.clone(), torch.zeros_like(y)
        self.is_broken = torch.zeros_like(y, dtype=torch.bool)

    @property
    def is_open(self) -> Tensor:
        return ~self.is_broken & (self.spent < self.budget)

    def ask(self, points: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """One query for each of these images. Returns the logits, and whether the model is fooled."""
        logits, _, is_fooled = self._answers(points, self.y[rows])
        self._charge(rows, 1, points, is_fooled & self.threat.contains(points, self.x[rows]))
        return logits, is_fooled

    def ask_about(self, row: int, points: Tensor) -> tuple[Tensor, Tensor]:
        """Several queries for one image, which count in their order. Returns the logits and a detector's alarm."""
        points, rows = points[: self.budget - int(self.spent[row])], self.y.new_tensor([row])
        logits, alarm, is_fooled = self._answers(points, self.y[row])
        wins = is_fooled & self.threat.contains(points, self.x[rows])
        last = int(wins.byte().argmax()) if wins.any() else len(points) - 1
        self._charge(rows, last + 1, points[last, None], wins[last, None])
        return logits, alarm

    @torch.no_grad()
    def _answers(self, points: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        parts = [self.target.guarded(points[part]) for part in self.target.batches(len(points))]
        logits, alarm = (torch.cat(each) for each in zip(*parts, strict=True))
        return logits, alarm, (logits.argmax(1) != y) & (alarm <= 0)

    def _charge(self, rows: Tensor, cost: int, points: Tensor, wins: Tensor) -> None:
        is_open = self.is_open[rows]
        self.spent[rows] += cost * is_open
        won = wins & is_open
        self.is_broken[rows[won]], self.points[rows[won]] = True, points[won].detach().clamp(0, 1)


class QueryAttack(Attack):
    """It tells the oracle which image each query is for, so that a whole batch can be attacked at once."""

    def search(self, oracle: Oracle) -> None:
        raise NotImplementedError


class DecisionAttack(QueryAttack):
    """It reads only whether the model is fooled, so the model may return nothing but a label."""


def search_within_budget(name: str, attack: Attack, oracle: Oracle) -> None:
    """Any other attack gets one image at a time, since only then is it certain whose query a point is."""
    if isinstance(attack, QueryAttack):
        attack.search(oracle)
        return
    own = {"queries", "n_queries"} & set(attack.setting_names())
    at_default = {key: oracle.budget for key in own if getattr(attack, key) == getattr(type(attack), key, None)}
    attack, target = replace(attack, **at_default), oracle.target
    kind = _CountedGuarded if isinstance(target.model, Guarded) else _Counted
    for row in range(len(oracle.x)):
        model, ledger = kind(oracle, row), Ledger(warnings=target.ledger.warnings, notes=target.ledger.notes)
        shown = Target(model, target.num_classes, batch_size=target.batch_size, ledger=ledger)
        try:
            with torch.enable_grad():
                points = attack(shown, oracle.x[row, None].clone(), oracle.y[row, None].clone(), oracle.threat)
            model(points.detach())  # an attack need not have tried the point that it returns
        except _Closed:
            continue
        except _WantsGradient:
            raise UserError(
                f"{name} takes gradients, which a black box does not give. With --queries, use --attack square for a "
                "model that returns scores, or --attack rays for labels."
            ) from None


class _Closed(BaseException):
    """Like the next, it is no Exception, because attacks catch those and go on."""


class _WantsGradient(BaseException):
    pass


class _Counted(nn.Module):
    def __init__(self, oracle: Oracle, row: int) -> None:
        super().__init__()
        self.oracle, self.row = oracle, row

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def guarded(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.requires_grad and torch.is_grad_enabled():
            raise _WantsGradient
        if not len(x):
            return x.new_empty(0, self.oracle.target.num_classes), x.new_empty(0)
        answers = self.oracle.ask_about(self.row, x)
        if not self.oracle.is_open[self.row]:
            raise _Closed
        return answers

    def forward(self, x: Tensor) -> Tensor:
        return self.guarded(x)[0]


class _CountedGuarded(_Counted, Guarded):
    pass
