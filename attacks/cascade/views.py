"""Ways to look at a model while searching, and the choice between them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rvbench.attacks.ascent import LossAndMargin, Objective, ascend, input_gradient
from rvbench.attacks.cascade.repair import Repair
from rvbench.attacks.fast_copy import attempt, bfloat16_copy, fast_copy
from rvbench.attacks.losses import logit_of, margin, without_class
from rvbench.core.model import Ensemble, Guarded
from rvbench.core.seeds import seeded
from rvbench.core.target import Target
from rvbench.core.threat import Threat

ANY_CLASS = -1
INNER_LOGITS = "the logits inside the model"


class Outputs(NamedTuple):
    """The search raises `scores` (D, B, K), from D draws or members. The `logits` and a detector's `alarm` decide."""

    scores: Tensor
    logits: Tensor
    alarm: Tensor | None = None


@dataclass(frozen=True)
class View:
    """One way to run a model for its gradients, such as through its surrogate or with rounding bypassed."""

    forward: Callable[[Tensor, int], Outputs]
    description: str = ""  # empty for the model as it is
    votes: bool = False  # its scores are those of members
    error: float = 0.0  # how far its margins may be from the real model's

    def objective(self, y: Tensor, wanted: Tensor, unit: float, draws: int = 1) -> Objective:
        """Raise the lead of `wanted` over the label, and keep a detector quiet. `unit` is a typical logit margin."""

        def objective(points: Tensor, rows: Tensor) -> LossAndMargin:
            outputs = self.forward(points, draws)
            leads = lead(outputs.scores, y[rows], wanted[rows])
            if outputs.alarm is not None:
                # A soft minimum works on whichever condition is further from being met.
                leads = -unit / 4 * torch.logaddexp(-4 * leads / unit, 4 * outputs.alarm)
            loss = leads[0] if len(leads) == 1 else _reweighted_mean(leads, self.votes)
            return LossAndMargin(loss, success_margin(outputs, y[rows], unit).detach().mean(0))

        return objective


def _reweighted_mean(leads: Tensor, votes: bool) -> Tensor:
    """The mean lead, with a gradient that spends little on a draw or member that is already well fooled."""
    fixed = leads.detach()
    spread = fixed.std(0).clamp_min(1e-30)
    weights = torch.sigmoid(-fixed / spread)
    if not votes:  # a draw that is far out of reach is not worth pushing either
        weights = weights * (1 - weights)
    weights = (weights + 1e-3) / (weights + 1e-3).sum(0)
    return fixed.mean(0) + (weights * (leads - fixed)).sum(0)


def lead(scores: Tensor, y: Tensor, wanted: Tensor) -> Tensor:
    best_rival = without_class(scores.detach(), y).argmax(-1)
    return logit_of(scores, torch.where(wanted == ANY_CLASS, best_rival, wanted)) - logit_of(scores, y)


def success_margin(outputs: Outputs, y: Tensor, unit: float) -> Tensor:
    """A margin that is above 0 where the input is misclassified and accepted."""
    margins = margin(outputs.logits, y)
    return margins if outputs.alarm is None else torch.minimum(margins, -unit * outputs.alarm)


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
    return View(forward, error=torch.inf if stands_in else 0.0)


def _repaired_view(target: Target, description: str, *, heads: bool, mend: bool, drop_nans: bool) -> View:
    plain = plain_view(target, surrogate=True)

    def one_draw(points: Tensor) -> Outputs:
        with Repair(points, target.num_classes, mend=mend and points.requires_grad, drop_nans=drop_nans) as repair:
            outputs = plain.forward(points, 1)
        if not (heads and repair.heads):
            return outputs
        scores = torch.stack(repair.heads).float()
        # Where the inner logits make the model's own decision, they also tell how close it was.
        inner = scores.detach().mean(0, keepdim=True)
        agree = inner.argmax(-1, keepdim=True) == outputs.logits.argmax(-1, keepdim=True)
        return Outputs(scores, torch.where(agree, inner, outputs.logits), outputs.alarm)

    def forward(points: Tensor, draws: int) -> Outputs:
        passes = [one_draw(points) for _ in range(draws if target.randomized else 1)]
        return Outputs(*(None if parts[0] is None else torch.cat(parts) for parts in zip(*passes, strict=True)))  # type: ignore[arg-type]

    return View(forward, description, heads and not target.randomized, plain.error)


def _surrogate_view(target: Target, surrogate: Callable[[Tensor], Tensor]) -> View:
    def forward(points: Tensor, draws: int) -> Outputs:
        scores = target.through(surrogate, points)[None]
        with torch.no_grad():
            return Outputs(scores, target.draws(points, draws))

    return View(forward, "the model's surrogate")


def _member_view(target: Target, ensemble: Ensemble) -> View:
    """Members' logits, whose gradients neither fade when a member is sure nor cancel behind a vote."""

    def forward(points: Tensor, draws: int) -> Outputs:
        members = target.count(ensemble.member_logits(points.to(target.dtype)).float(), points)
        return Outputs(members, ensemble.combine(members.detach())[None])

    return View(forward, "each member's logits", votes=True)


def candidate_views(target: Target, x: Tensor, y: Tensor) -> list[View]:
    """The model as it is, and every other view that shows something else. An ordinary model has only the first."""
    fast = fast_copy(target, x)
    model, views = fast.model, [plain_view(fast, surrogate=True)]
    if not isinstance(model, Guarded) and (surrogate := getattr(model, "surrogate", None)):
        views.append(_surrogate_view(fast, surrogate))
    if isinstance(model, Ensemble) and model.members_classify and not (target.randomized or target.probabilities):
        views.append(_member_view(fast, model))
        return views

    points = x[:8].clone().requires_grad_()
    gradient = _raw_gradient(views[0], points, y[:8])
    drop_nans = gradient is not None and not bool(gradient.isfinite().all())
    for mend in (True, False):  # a model may not run with gradients forced on
        repair = Repair(points, target.num_classes, mend=mend)
        if (scores := attempt(partial(_scores_under, repair, views[0]))) is None:
            continue
        repairs = sorted(repair.repairs | ({"NaN gradients"} if drop_nans else set()))
        repaired = partial(_repaired_view, fast, mend=mend and bool(repairs), drop_nans=drop_nans or bool(repairs))
        if repairs:
            views.append(repaired(f"gradients restored through {', '.join(repairs)}", heads=False))
            restored = _raw_gradient(views[-1], points, y[:8])
            if restored is None or (gradient is not None and torch.allclose(restored, gradient, rtol=1e-3, atol=0)):
                views.pop()
        # Behind a detector, inner logits belong to its probes or noisy passes rather than to the decision.
        heads = [] if isinstance(model, Guarded) else repair.heads
        if heads and not _is_affine_in(scores, heads[-1].detach().float()):
            views.append(repaired(INNER_LOGITS, heads=True))
        break
    return views


def _scores_under(repair: Repair, view: View) -> Tensor:
    with torch.enable_grad(), repair:
        outputs = view.forward(repair.x, 1)
    return outputs.scores[0].detach()


def _raw_gradient(view: View, points: Tensor, y: Tensor) -> Tensor | None:
    """With any NaN left in, and on the same draw of a randomised model every time. None where there is none."""

    def gradient() -> Tensor:
        with seeded("raw gradient"), torch.enable_grad():
            return torch.autograd.grad(margin(view.forward(points, 1).scores, y).sum(), points)[0]

    return attempt(gradient)


def _is_affine_in(scores: Tensor, head: Tensor) -> bool:
    """Whether the model's output is this head up to a scale, and a shift for each image or class."""

    def centred(values: Tensor) -> Tensor:
        values = values - values.mean(1, keepdim=True)
        return (values - values.mean(0) if len(values) > 1 else values).flatten()

    return bool(torch.cosine_similarity(centred(scores), centred(head), dim=0) > 0.9999)


def rank_views(views: list[View], real: View, x: Tensor, y: Tensor, threat: Threat, unit: float) -> list[View]:
    """The views that have a gradient, ordered by how far a short attack through each moves the real model."""
    any_class, trials = torch.full_like(y, ANY_CLASS), []
    for view in views:
        objective = view.objective(y, any_class, unit, draws=2)
        # Away from the clean image, where a dead gradient is not an accident of flat backgrounds.
        found = attempt(partial(input_gradient, objective, threat.random_point(x)))
        live = found[0].flatten(1).any(1).float().mean().item() if found else 0.0
        if live and len(views) == 1:
            return views
        if live:
            points = ascend(objective, threat.around(x, exact=True), x, [1.0, 0.5, 0.25, 0.25])
            with torch.no_grad():
                margins = success_margin(real.forward(points, 8), y, unit).mean(0)
            trials.append((live + (margins > 0).float().mean().item() + (margins / unit).tanh().mean().item(), view))
    return [view for _, view in sorted(trials, key=lambda trial: -trial[0])]


def bfloat16_view(target: Target, x: Tensor, y: Tensor, threat: Threat, unit: float) -> View | None:
    """The plain view in bfloat16, if that is faster and the radius is not lost in its rounding."""
    halved = None if target.randomized or isinstance(target.model, Guarded) else bfloat16_copy(target, x)
    if halved is None:
        return None
    points, any_class = threat.random_point(x), torch.full_like(y, ANY_CLASS)
    (gradient, current), (rough_gradient, rough) = (
        input_gradient(plain_view(each).objective(y, any_class, unit), points)
        for each in (fast_copy(target, x), halved)
    )
    gain, rough_gain = ((threat.direction(g) * gradient).sum((1, 2, 3)) for g in (gradient, rough_gradient))
    error = 2 * (current.margin - rough.margin).abs().max().item()
    is_faithful = (rough_gain / gain).nanmedian() > 0.97 and error < 0.25 * threat.eps * gain.median()
    return View(plain_view(halved).forward, error=error) if is_faithful else None
