"""The cascade on a deterministic model.

It gives ever longer gradient runs to ever fewer images, and adds other searches where those runs prove unreliable.
"""

import math

import torch
from torch import Tensor

from rvbench.attacks.ascent import cosine_steps
from rvbench.attacks.cascade.estimation import estimated_step
from rvbench.attacks.cascade.pairs import Pairs
from rvbench.attacks.cascade.state import SearchState
from rvbench.attacks.cascade.views import INNER_LOGITS, View, bfloat16_view, candidate_views, rank_views
from rvbench.attacks.cascade.windows import shrinking_areas, stripes, window_search
from rvbench.core.target import Target
from rvbench.core.threat import Threat

# Disagreement is how much further another search got, as a share of the progress made before it.
ROUGH = 0.06  # above this, gradients find local optima only
UNRANKABLE = 0.4  # assumed where images that seemed far from being broken were broken all the same
MISLEADING = 0.6  # above this, scores alone do about as well as gradients

TRIAL_IMAGES = 24

# Each stage has a number of pairs for each active image, a least number of pairs, and its step sizes.
_STAGES = (
    (2.5, 64, [1.0, 0.6, 0.4, 0.2]),
    (0.8, 48, cosine_steps(10, 1.0, 0.03)),
    (0.2, 24, cosine_steps(30, 2.0, 0.02)),
)


def attack_deterministic(target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    state = SearchState(target, x, y, threat)
    trial = state.active()[: min(TRIAL_IMAGES, target.batch_size)]
    if not len(trial):
        return x
    candidates = candidate_views(target, x[trial], y[trial])
    inner = next((view for view in candidates if view.description == INNER_LOGITS and not view.error), None)
    if inner and state.is_saturated():
        state = SearchState(target, x, y, threat, inner)
    views = rank_views(candidates, state.real, x[trial], y[trial], threat, state.unit)
    searches, disagreement = [], 0.0
    for rank, view in enumerate(views[:3]):
        if view.description:
            target.note("escalated", f"Searched on {view.description}.")
        quick = bfloat16_view(target, x[trial], y[trial], threat, state.unit) if view is candidates[0] else None
        searches.append(Pairs(state, view))
        if rank:
            _try_other_view(searches[-1], quick or view)
        else:
            disagreement = _run_stages(searches[-1], state.active(), quick or view)
    if len(state.active()):
        _escalate(state, searches, disagreement)
    return state.points


def _escalate(state: SearchState, searches: list[Pairs], disagreement: float) -> None:
    target = state.target
    if sum(pairs.misranked for pairs in searches) >= max(3, 0.02 * len(state.active())):
        disagreement = max(disagreement, UNRANKABLE)
        _run_every_image(searches)
        if not len(state.active()):
            return
    gain = _gain_of_scores(state) if searches else math.inf
    if gain > MISLEADING:
        target.note("escalated", "Gradients are missing or misleading, so they were estimated from scores.")
        _search_without_gradients(state)
    elif max(disagreement, gain) > ROUGH:
        target.note("escalated", "Restarts disagree, so score-based search and more restarts were added.")
    _restart_nearest(state, searches, min(max(disagreement, gain), 1.0))
    _warn_if_flat(state)


def _share(state: SearchState, share: float, least: int) -> int:
    return max(least, math.ceil(share * len(state.active())))


def _run_stages(pairs: Pairs, images: Tensor, quick: View) -> float:
    """Give ever longer runs to ever fewer pairs. Returns how far the long runs of one pair disagree."""
    pairs.run(pairs.columns(images, 0, 1), pairs.from_clean, [1.0, 0.5, 0.25], view=quick)
    pairs.run(pairs.columns(images, 1), pairs.from_clean, [1.0], view=quick)
    count = int(pairs.state.is_active[images].sum())
    for share, least, step_sizes in _STAGES:
        _widening_stage(pairs, max(least, math.ceil(share * count)), step_sizes, quick)
    repeated = pairs.nearest(max(16, math.ceil(0.12 * count)))
    before = pairs.best.flatten()[repeated]
    reached = pairs.run(repeated, pairs.from_corner, cosine_steps(30, 2.0, 0.02), momentum=0.25)
    progress = (pairs.best - pairs.clean).flatten()[repeated].clamp_min(1e-6 * pairs.state.unit)
    # A run that succeeded stopped early, which says nothing about the landscape.
    gaps = ((reached - before).abs() / progress)[pairs.state.is_active[repeated // pairs.wanted.shape[1]]]
    return gaps.nan_to_num(0.0).quantile(0.8).item() if len(gaps) else 0.0


def _widening_stage(pairs: Pairs, count: int, step_sizes: list[float], quick: View) -> None:
    """Run the nearest pairs. If one of the farther half succeeds, too few were chosen, so run the next ones too."""
    width, tried = pairs.wanted.shape[1], torch.zeros_like(pairs.wanted, dtype=torch.bool).flatten()
    for _ in range(8):
        ranked = pairs.nearest(len(tried))
        chosen = ranked[~tried[ranked]][:count]
        tried[chosen] = True
        near, far = chosen[: len(chosen) // 2], chosen[len(chosen) // 2 :]
        pairs.run(near, pairs.from_random, step_sizes, view=quick)
        was_active = pairs.state.is_active[far // width]
        pairs.run(far, pairs.from_random, step_sizes, view=quick)
        broken = (far // width)[was_active & ~pairs.state.is_active[far // width]].unique()
        pairs.misranked += len(broken) if len(step_sizes) >= 10 else 0
        if not len(broken):
            return


def _try_other_view(pairs: Pairs, quick: View) -> None:
    """Another view tries the nearest quarter of the images, and the next quarter for as long as it breaks some."""
    state, count = pairs.state, _share(pairs.state, 0.25, 16)
    while True:
        ranked = state.nearest(len(state))
        images, active = ranked[pairs.runs[ranked, 0] == 0][:count], len(ranked)
        if len(images):
            _run_stages(pairs, images, quick)
        if len(state.active()) == active:
            return


def _run_every_image(searches: list[Pairs]) -> None:
    """Where the ranking cannot be trusted, every image gets a long run through every view."""
    for pairs in searches:
        images = pairs.state.active()
        likeliest = pairs.remaining()[images].argmin(1)
        pairs.run(images * pairs.wanted.shape[1] + likeliest, pairs.from_random, [0.25] * 30)


def _gain_of_scores(state: SearchState) -> float:
    """Measure how much a short search without gradients adds to a few images' margins, as a share of their gain."""
    active = state.active()
    images = torch.cat([state.nearest(8), active[torch.randperm(len(active))[:8]]]).unique()
    before = state.margins[images]
    progress = (before - state.clean_margin[images]).clamp_min(1e-6 * state.unit)
    _, after = window_search(state, images, state.points[images], _fine_areas(48))
    gains = ((after - before) / progress).nan_to_num(0.0, 0.0, 0.0)
    return gains.quantile(0.75).item()


def _fine_areas(queries: int) -> list[float]:
    return shrinking_areas(queries, 0.015, 0.002)


def _search_without_gradients(state: SearchState) -> None:
    images = state.active()
    window_search(state, images, stripes(state, images), shrinking_areas(200, 0.4, 0.01))
    for share in (1.0, 0.4, 0.2):
        for image in state.nearest(_share(state, share, 8)).tolist():
            estimated_step(state, image)
    for share, queries in ((1.0, 600), (0.5, 2000)):
        images = state.nearest(_share(state, share, 8))
        window_search(state, images, state.points[images], shrinking_areas(queries, 0.05, 0.001))


def _restart_nearest(state: SearchState, searches: list[Pairs], disagreement: float) -> None:
    """Restart on the images that a luckier run could break, until several rounds in a row break none."""
    reach, rough = max(0.04, 5 * disagreement), disagreement > ROUGH
    patience, idle = (4 if rough else 2), 0
    for turn in range(16):
        active = len(state.active())
        if idle >= patience or not active:
            return
        share, least = max(0.05, 0.3 * 0.7**idle) if rough else 0.05, 12
        if searches:
            pairs = searches[turn % len(searches)]
            chosen = pairs.nearest(_share(state, share, least), within=reach, run_penalty=disagreement / 8)
            if rough:
                pairs.run(chosen, lambda images: stripes(state, images), cosine_steps(30, 1.0, 0.05))
            else:
                start, first = (pairs.from_corner, 2.0) if turn % 2 else (pairs.from_best, 0.25)
                pairs.run(chosen, start, cosine_steps(60, first, 0.005), momentum=0.25)
        if rough:
            images = state.nearest(_share(state, share, least), within=reach)
            window_search(state, images, state.points[images], _fine_areas(200))
        idle = 0 if len(state.active()) < active else idle + 1


def _warn_if_flat(state: SearchState) -> None:
    unmoved = int((state.margins <= state.clean_margin)[state.active()].sum())
    if unmoved > len(state.active()) / 2:
        state.target.warn(
            "flat_scores",
            "Nothing that was tried moved the scores of most images, so this figure is only a loose upper bound. "
            "Return real logits, or give the model a differentiable `surrogate(x)` method.",
        )
