"""Ways to look at a model while searching, and the choice between them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rvbench.attacks.ascent import LossAndMargin, Objective, ascend, input_gradient
from rvbench.attacks.gradients.fast_copy import half_copy, half_types
from rvbench.attacks.gradients.goals import ANY_CLASS, Goal, Outputs
from rvbench.core.devices import attempt
from rvbench.core.model import Ensemble, Guarded
from rvbench.core.seeds import seeded
from rvbench.core.target import Target
from rvbench.core.threat import Threat

Kind = Literal[
    "plain",
    "surrogate",
    "members",
    "repaired",
    "inner_logits",
    "inner_network",
    "branches",
    "choices",
    "orthogonal",
    "estimates",
]
# An ensemble's own margin stalls while a member is sure, so only the members tell which images are near. Likewise, the
# branch that a model takes says little about the others. An orthogonal gradient is not that of a lead.
_PLACES = {"members": 0, "branches": 0, "orthogonal": 2}


class Slope(NamedTuple):
    gradient: Tensor
    margin: Tensor


@dataclass(frozen=True)
class View:
    """One way to run a model for its gradients, such as through its surrogate or with rounding bypassed."""

    forward: Callable[[Tensor, int], Outputs]  # from points and a number of draws
    kind: Kind = "plain"
    description: str = ""  # for the user; empty for the model as it is
    votes: bool = False  # its scores are those of members
    error: float = 0.0  # how far its margins may be from the real model's
    rebuild: Callable[[Target], "View"] | None = None  # makes the same view of a copy of the model
    tie: bool = False  # half of the votes will do, as where a tie goes to the lower class

    def objective(self, goal: Goal, y: Tensor, wanted: Tensor | None = None, draws: int = 1) -> Objective:
        classes = torch.full_like(y, ANY_CLASS) if wanted is None else wanted

        def objective(points: Tensor, rows: Tensor) -> LossAndMargin:
            outputs = self.forward(points, draws)
            loss = self.lead(goal, outputs, y[rows], classes[rows])
            return LossAndMargin(loss, goal.margin(outputs, y[rows]).detach().mean(0))

        return objective

    def lead(self, goal: Goal, outputs: Outputs, y: Tensor, wanted: Tensor) -> Tensor:
        leads = goal.leads(outputs, y, wanted)
        if len(leads) == 1:
            return leads[0]
        if outputs.barred is not None:
            return leads.nan_to_num(-torch.inf).amax(0)
        return _majority_lead(leads, len(leads) // 2 + (not self.tie)) if self.votes else _reweighted_mean(leads)

    def announce(self, target: Target) -> None:
        if self.description:
            target.note(self.kind, f"Searched on {self.description}.")


def _reweighted_mean(leads: Tensor) -> Tensor:
    """The mean lead, with a gradient that spends little on a draw that is well fooled or far out of reach."""
    fixed = leads.detach()
    weights = torch.sigmoid(-fixed / fixed.std(0).clamp_min(1e-30))
    weights = weights * (1 - weights) + 1e-3
    return fixed.mean(0) + (weights / weights.sum(0) * (leads - fixed)).sum(0)


def _majority_lead(leads: Tensor, needed: int) -> Tensor:
    """The lead of the member that decides the vote. Its gradient ignores the minority that is hardest to fool."""
    majority = leads.topk(needed, dim=0).values
    fixed = majority.detach()
    # Members within a logit of each other share the effort, since a softmax makes little difference between them.
    weights = (-fixed / (0.15 * leads.detach().std(0)).clamp_min(1.0)).softmax(0)
    return fixed[-1] + (weights * (majority - fixed)).sum(0)


def plain_view(target: Target, *, surrogate: bool = False) -> View:
    def forward(points: Tensor, draws: int) -> Outputs:
        if not isinstance(target.model, Guarded):
            logits = target.draws(points, draws)
            return Outputs(logits, logits)
        passes = [target.guarded(points, surrogate=surrogate) for _ in range(draws if target.randomized else 1)]
        logits, alarm = map(torch.stack, zip(*passes, strict=True))
        return Outputs(logits, logits, alarm)

    route = getattr(type(target.model), "guarded_surrogate", Guarded.guarded_surrogate)
    stands_in = surrogate and route is not Guarded.guarded_surrogate
    return View(forward, error=torch.inf if stands_in else 0.0, rebuild=partial(plain_view, surrogate=surrogate))


def member_view(target: Target) -> View:
    """An ensemble's member logits, whose gradients neither fade when a member is sure nor cancel behind a vote."""
    ensemble = target.model
    assert isinstance(ensemble, Ensemble)

    def forward(points: Tensor, draws: int) -> Outputs:
        given = points.to(target.dtype, copy=target.writes_input)
        members = target.count(ensemble.member_logits(given).float(), points)
        decision = ensemble.combine(members.detach())
        return Outputs(members, (decision.clamp_min(1e-35).log() if target.probabilities else decision)[None])

    return View(forward, "members", "each member's logits", votes=True, rebuild=member_view)


def rank_views(views: list[View], real: View, goal: Goal, x: Tensor, y: Tensor, threat: Threat) -> list[View]:
    """The views that have a gradient, ordered by how far a short attack through each moves the real model."""
    trials = []
    for view in views:
        objective = view.objective(goal, y, draws=2)
        # Away from the clean image, where a dead gradient is not an accident of flat backgrounds.
        found = attempt(partial(input_gradient, objective, threat.random_point(x)))
        live = found[0].flatten(1).any(1).float().mean().item() if found else 0.0
        if live and len(views) == 1:
            return views
        if live:
            points = ascend(objective, threat.around(x, exact=True), x, [1.0, 0.5, 0.25, 0.25])
            with torch.no_grad():
                margins = goal.margin(real.forward(points, 8), y).mean(0)
            effect = (margins > 0).float().mean().item() + (margins / goal.unit).tanh().mean().item()
            # A view that does not see the model's own answers has to do clearly better to come first.
            trials.append((live + effect - (0.1 if view.error else 0.0), view))
    return [view for _, view in sorted(trials, key=lambda trial: (_PLACES.get(trial[1].kind, 1), -trial[0]))]


def half_view(view: View, target: Target, goal: Goal, x: Tensor, y: Tensor, threat: Threat) -> View | None:
    """The view in 16 bits, if that is faster and the radius is not lost in its rounding."""
    if view.rebuild is None:
        return None
    for dtype in half_types(target, x):
        if (halved := half_copy(target, x, dtype)) is None:
            continue
        points, quick, non_finite = threat.random_point(x), view.rebuild(halved), target.ledger.non_finite
        exact, rough = (attempt(partial(slope_of, each, goal, points, y)) for each in (view, quick))
        target.ledger.non_finite = non_finite  # an overflow fails the trial, and nothing else
        if exact and rough and (error := rounding_error(exact, rough, threat, 0.25)) is not None:
            target.note("half_precision", f"Most gradients were taken in {str(dtype).removeprefix('torch.')}.")
            return replace(view, forward=quick.forward, error=max(error, view.error))
    return None


def slope_of(view: View, goal: Goal, points: Tensor, y: Tensor) -> Slope:
    """On the same draws every time, so that two precisions can be compared."""
    with seeded("slope"):
        gradient, current = input_gradient(view.objective(goal, y), points)
    return Slope(gradient, current.margin)


def rounding_error(exact: Slope, rough: Slope, threat: Threat, share: float) -> float | None:
    """How far rough margins may be off. None if that is more than `share` of a step's gain, or if steps go astray."""
    gain, rough_gain = ((threat.direction(each.gradient) * exact.gradient).sum((1, 2, 3)) for each in (exact, rough))
    error = 2 * (exact.margin - rough.margin).abs().max().item()
    return error if (rough_gain / gain).nanmedian() > 0.97 and error < share * threat.eps * gain.median() else None
