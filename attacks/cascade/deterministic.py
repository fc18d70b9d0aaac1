"""The cascade on a deterministic model.

It gives ever longer gradient runs to ever fewer images, and adds other searches where those runs prove unreliable.
"""

import math
from contextlib import suppress

import torch
from torch import Tensor

from rvbench.attacks.adaptive.mora import MORA
from rvbench.attacks.cascade.boundary import follow_boundary
from rvbench.attacks.cascade.estimation import estimated_step
from rvbench.attacks.cascade.pairs import Pairs, Runs
from rvbench.attacks.cascade.restarts import MISLEADING, ROUGH, restart_nearest, restart_thoroughly
from rvbench.attacks.cascade.stages import run_stages
from rvbench.attacks.cascade.state import SearchState
from rvbench.attacks.cascade.transfer import warn_if_transfer_paid
from rvbench.attacks.cascade.windows import fine_areas, parallel_window_search, shrinking_areas, stripes, window_search
from rvbench.attacks.gradients.candidates import candidate_views
from rvbench.attacks.gradients.fast_copy import fast_copy
from rvbench.attacks.gradients.partial_gradient import has_partial_gradient
from rvbench.attacks.gradients.softening import activation_widths
from rvbench.attacks.gradients.views import (
    ANY_CLASS,
    INNER_LOGITS,
    MEMBERS,
    View,
    half_view,
    plain_view,
    rank_views,
    success_margin,
)
from rvbench.core.errors import UserError
from rvbench.core.model import Ensemble
from rvbench.core.norms import NORMS
from rvbench.core.precision import true_float32
from rvbench.core.target import Target
from rvbench.core.threat import Threat

_UNRANKABLE = 0.4  # the disagreement assumed where images that seemed far from being broken were broken all the same
_SHALLOW = 10  # activations in a member
TRIAL_IMAGES = 24


def attack_deterministic(target: Target, x: Tensor, y: Tensor, threat: Threat, *, thorough: bool) -> Tensor:
    earlier_passes = target.ledger.forward + target.ledger.backward
    state = SearchState(target, x, y, threat)
    trial = state.active()[: min(TRIAL_IMAGES, target.batch_size)]
    if not len(trial):
        return x
    candidates = candidate_views(target, x[trial], y[trial])
    inner = next((view for view in candidates if view.description == INNER_LOGITS and not view.error), None)
    if inner and state.is_saturated():
        state = SearchState(target, x, y, threat, inner)
    state.allow_for_batch_effects()
    views = rank_views(candidates, state.real, x[trial], y[trial], threat, state.unit)
    searches, disagreement = [], 0.0
    for rank, view in enumerate(views[:4]):
        if view.description:
            target.note("escalated", f"Searched on {view.description}.")
        searches.append(_search_through(view, state, trial))
        if not rank:
            disagreement = run_stages(searches[-1], state.active())
        elif view.votes:  # the model's own margin does not tell which images are near in this view
            run_stages(searches[-1], state.active())
        else:
            _try_other_view(searches[-1])
    if any(_has_deep_members(pairs) for pairs in searches):
        _run_mora(state)
    if len(state.active()):
        is_partial = has_partial_gradient(target, views, state.real, x[trial], y[trial], threat)
        _escalate(state, searches, disagreement, is_partial=is_partial, thorough=thorough)
    if thorough:
        restart_thoroughly(state, searches, target.ledger.forward + target.ledger.backward - earlier_passes)
    warn_if_transfer_paid(target, state.broken_by_transfer, len(state.active()))
    _warn_if_flat(state)
    _warn_if_unconfirmed(state)
    return state.points


def _search_through(view: View, state: SearchState, trial: Tensor) -> Pairs:
    x, y = state.x[trial], state.y[trial]
    quick = half_view(view, state.target, x, y, state.threat, state.unit)
    objective = view.objective(y, torch.full_like(y, ANY_CLASS), state.unit)
    return Pairs(state, view, quick, activation_widths(objective, x[:8], state.threat))


def _has_deep_members(pairs: Pairs) -> bool:
    """With many activations in each member, short runs hardly tell which members can be fooled together."""
    model = pairs.state.target.model
    if not isinstance(model, Ensemble) or pairs.view.description != MEMBERS:
        return False
    return len(pairs.widths) > _SHALLOW * len(model.members)


def _run_mora(state: SearchState) -> None:
    fast, active = fast_copy(state.target, state.x, safe_backward=False), state.active()
    for part in fast.batches(len(active)):
        images = active[part]
        with suppress(UserError):  # mora refuses an ensemble whose answer is not that of its members
            points = MORA(steps=20, targets=2)(fast, state.x[images], state.y[images], state.threat)
            state.offer(images, points, state.measure(images, points))


def _escalate(
    state: SearchState, searches: list[Pairs], disagreement: float, *, is_partial: bool, thorough: bool
) -> None:
    target = state.target
    if sum(pairs.misranked for pairs in searches) >= max(3, 0.02 * len(state.active())):
        disagreement = max(disagreement, _UNRANKABLE)
        searches[0].transfer().to_all()
        _run_every_image(searches)
        if not len(state.active()):
            return
    gain = _gain_of_scores(state) if searches and not is_partial else math.inf
    if gain > MISLEADING:
        target.note("escalated", "Gradients are missing or misleading, so they were estimated from scores.")
        with true_float32(state.x.device):  # differences between scores would be lost in rounding
            _search_without_gradients(state)
    active = len(state.active())
    has_settled = restart_nearest(state, searches, min(max(disagreement, gain), 1.0), gain)
    if searches and (len(state.active()) < active or not NORMS[state.threat.norm].is_box):
        searches[0].transfer().to_sample(state.sample(12, 6))
        if state.threat.norm == "l2" and (state.broken_by_transfer or disagreement > ROUGH):
            follow_boundary(searches[0], patience=4 if thorough else 1)
    if gain > MISLEADING and len(state.active()):
        target.warn(
            "weak_search",
            "No useful gradient was found, and a search on scores alone can miss examples, so this figure may be too "
            "high. Give the model a differentiable `surrogate(x)` method.",
        )
    elif not has_settled and not thorough:
        target.warn(
            "weak_search",
            "The last restarts were still breaking images, so this figure is likely too high. Use "
            "--set effort=thorough, or give the model a smoother `surrogate(x)` method.",
        )


def _try_other_view(pairs: Pairs) -> None:
    """Another view tries the nearest quarter of the images, and the next quarter for as long as it breaks some."""
    state, count = pairs.state, pairs.state.share(0.25, 16)
    tried = torch.zeros_like(state.is_active)
    while True:
        ranked = state.nearest(len(state))
        images, active = ranked[~tried[ranked]][:count], len(ranked)
        tried[images] = True
        if len(images):
            run_stages(pairs, images)
        if len(state.active()) == active:
            return


def _run_every_image(searches: list[Pairs]) -> None:
    """Where the ranking cannot be trusted, every image gets a long run through every view."""
    for pairs in searches:
        images = pairs.state.active()
        likeliest = pairs.remaining()[images].argmin(1)
        pairs.run([Runs(images * pairs.wanted.shape[1] + likeliest, pairs.from_random)], [0.25] * 30)


def _gain_of_scores(state: SearchState) -> float:
    """Measure how much a short search without gradients adds to a few images' margins, as a share of their gain."""
    images = state.sample(8, 8)
    before = state.margins[images] = state.measure(images, state.points[images])  # 16 bits may have measured them
    progress = (before - state.clean_margin[images]).clamp_min(1e-6 * state.unit)
    parallel_window_search(state, images, fine_areas(44), together=11)
    gains = ((state.margins[images] - before) / progress).nan_to_num(0.0, 0.0, 0.0)
    return gains.quantile(0.75).item()


def _search_without_gradients(state: SearchState) -> None:
    images = state.active()
    window_search(state, images, stripes(state, images), shrinking_areas(200, 0.4, 0.01))
    for share in (1.0, 0.4, 0.2):
        for image in state.nearest(state.share(share, 8)).tolist():
            estimated_step(state, image)
    for share, queries in ((1.0, 600), (0.5, 2000)):
        images = state.nearest(state.share(share, 8))
        window_search(state, images, state.points[images], shrinking_areas(queries, 0.05, 0.001))


def _warn_if_flat(state: SearchState) -> None:
    unmoved = int((state.margins <= state.clean_margin)[state.active()].sum())
    if unmoved > len(state.active()) / 2:
        state.target.warn(
            "flat_scores",
            "Nothing that was tried moved the scores of most images, so this figure is only a loose upper bound. "
            "Return real logits, or give the model a differentiable `surrogate(x)` method.",
        )


@torch.no_grad()
def _warn_if_unconfirmed(state: SearchState) -> None:
    """The search ran on copies and views of the model. If one answers otherwise, it gave up on images too early."""
    images = (~state.is_active).nonzero().flatten()[: min(TRIAL_IMAGES, state.target.batch_size)]
    if not len(images):
        return
    margins = success_margin(plain_view(state.target).forward(state.points[images], 1), state.y[images], state.unit)
    if (margins <= 0).sum() > max(1, 0.1 * len(images)):
        state.target.warn(
            "weak_search",
            "Points that fooled the copy on which cascade searched do not fool the model itself, so this figure may be "
            "far too high. Run --attack cascade,pgd,square and report the worst case.",
        )
