"""The cascade on a deterministic model: a funnel of gradient runs, then as much more as their record calls for."""

import math

import torch
from torch import Tensor

from rvbench.attacks.ascent import cosine_steps
from rvbench.attacks.cascade.board import Board
from rvbench.attacks.cascade.estimation import estimated_step
from rvbench.attacks.cascade.pairs import Pairs
from rvbench.attacks.cascade.views import INNER_LOGITS, View, bfloat16_view, candidate_views, rank_views
from rvbench.attacks.cascade.windows import shrinking_areas, stripes, window_search
from rvbench.core.target import Target
from rvbench.core.threat import Threat

# Doubt is how much further another search got, as a share of the progress made before it.
ROUGH = 0.06  # above this, gradients find local optima only
BLIND = 0.6  # above this, scores alone do about as well as gradients

TRIAL_IMAGES = 24


def attack_deterministic(target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    board = Board(target, x, y, threat)
    trial = board.standing()[: min(TRIAL_IMAGES, target.batch_size)]
    if not len(trial):
        return x
    candidates = candidate_views(target, x[trial], y[trial])
    inner = next((view for view in candidates if view.description == INNER_LOGITS and not view.error), None)
    if inner and board.is_saturated():
        board = Board(target, x, y, threat, inner)
    views = rank_views(candidates, board.real, x[trial], y[trial], threat, board.unit)
    searches, doubt = [], 0.0
    for rank, view in enumerate(views[:3]):
        if view.description:
            target.note("escalated", f"Searched on {view.description}.")
        quick = bfloat16_view(target, x[trial], y[trial], threat, board.unit) if view is candidates[0] else None
        searches.append(Pairs(board, view))
        images = board.nearest(_share(board, 0.25, 16)) if rank else board.standing()
        disagreement = _funnel(searches[-1], images, quick or view)
        doubt = doubt if rank else disagreement
    if len(board.standing()):
        _escalate(board, searches, doubt)
    return board.point


def _escalate(board: Board, searches: list[Pairs], doubt: float) -> None:
    target = board.target
    gain = _gain_of_scores(board) if searches else math.inf
    if gain > BLIND:
        target.note("escalated", "Gradients are missing or misleading, so they were estimated from scores.")
        _search_blind(board)
    elif max(doubt, gain) > ROUGH:
        target.note("escalated", "Restarts disagree, so score-based search and more restarts were added.")
    _persist(board, searches, min(max(doubt, gain), 1.0))
    _warn_if_flat(board)


def _share(board: Board, share: float, least: int) -> int:
    return max(least, math.ceil(share * len(board.standing())))


def _funnel(pairs: Pairs, images: Tensor, quick: View) -> float:
    """Ever longer runs on ever fewer pairs. Returns how far the long runs of one pair disagree."""
    pairs.run(pairs.columns(images, 0, 1), pairs.from_clean, [1.0, 0.5, 0.25], view=quick)
    pairs.run(pairs.columns(images, 1), pairs.from_clean, [1.0], view=quick)
    count = int(pairs.board.is_standing[images].sum())

    def nearest(share: float, least: int) -> Tensor:
        return pairs.nearest(max(least, math.ceil(share * count)))

    pairs.run(nearest(2.5, 64), pairs.from_random, [1.0, 0.6, 0.4, 0.2], view=quick)
    pairs.run(nearest(0.8, 48), pairs.from_random, cosine_steps(10, 1.0, 0.03), view=quick)
    pairs.run(nearest(0.2, 24), pairs.from_random, cosine_steps(30, 2.0, 0.02), view=quick)
    repeated = nearest(0.12, 16)
    before = pairs.best.flatten()[repeated]
    reached = pairs.run(repeated, pairs.from_corner, cosine_steps(30, 2.0, 0.02), momentum=0.25)
    progress = (pairs.best - pairs.clean).flatten()[repeated].clamp_min(1e-6 * pairs.board.unit)
    # A run that succeeded stopped early, which says nothing about the landscape.
    gaps = ((reached - before).abs() / progress)[pairs.board.is_standing[repeated // pairs.wanted.shape[1]]]
    return gaps.nan_to_num(0.0).quantile(0.8).item() if len(gaps) else 0.0


def _gain_of_scores(board: Board) -> float:
    """What a short search without gradients adds to a few images' best points."""
    standing = board.standing()
    images = torch.cat([board.nearest(8), standing[torch.randperm(len(standing))[:8]]]).unique()
    before = board.margin[images]
    progress = (before - board.clean_margin[images]).clamp_min(1e-6 * board.unit)
    _, after = window_search(board, images, board.point[images], _fine_areas(48))
    gains = ((after - before) / progress).nan_to_num(0.0, 0.0, 0.0)
    return gains.quantile(0.75).item()


def _fine_areas(queries: int) -> list[float]:
    return shrinking_areas(queries, 0.015, 0.002)


def _search_blind(board: Board) -> None:
    images = board.standing()
    window_search(board, images, stripes(board, images), shrinking_areas(200, 0.4, 0.01))
    for share in (1.0, 0.4, 0.2):
        for image in board.nearest(_share(board, share, 8)).tolist():
            estimated_step(board, image)
    for share, queries in ((1.0, 600), (0.5, 2000)):
        images = board.nearest(_share(board, share, 8))
        window_search(board, images, board.point[images], shrinking_areas(queries, 0.05, 0.001))


def _persist(board: Board, searches: list[Pairs], doubt: float) -> None:
    """Go on with what is within reach of luck, for as long as images keep falling."""
    reach, rough = max(0.04, 5 * doubt), doubt > ROUGH
    patience, idle = (4 if rough else 2), 0
    for turn in range(16):
        standing = len(board.standing())
        if idle >= patience or not standing:
            return
        share, least = max(0.05, 0.3 * 0.7**idle) if rough else 0.05, 12
        if searches:
            pairs = searches[turn % len(searches)]
            chosen = pairs.nearest(_share(board, share, least), within=reach, fatigue=doubt / 8)
            if rough:
                pairs.run(chosen, lambda images: stripes(board, images), cosine_steps(30, 1.0, 0.05))
            else:
                start, first = (pairs.from_corner, 2.0) if turn % 2 else (pairs.from_best, 0.25)
                pairs.run(chosen, start, cosine_steps(60, first, 0.005), momentum=0.25)
        if rough:
            images = board.nearest(_share(board, share, least), within=reach)
            window_search(board, images, board.point[images], _fine_areas(200))
        idle = 0 if len(board.standing()) < standing else idle + 1


def _warn_if_flat(board: Board) -> None:
    unmoved = int((board.margin <= board.clean_margin)[board.standing()].sum())
    if unmoved > len(board.standing()) / 2:
        board.target.warn(
            "flat_scores",
            "Nothing that was tried moved the scores of most images, so this figure is only a loose upper bound. "
            "Return real logits, or give the model a differentiable `surrogate(x)` method.",
        )
