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
UNRANKABLE = 0.4  # assumed where images that seemed far from falling fell all the same
BLIND = 0.6  # above this, scores alone do about as well as gradients

TRIAL_IMAGES = 24

# Pairs for each standing image, the fewest pairs, and their steps.
_STAGES = (
    (2.5, 64, [1.0, 0.6, 0.4, 0.2]),
    (0.8, 48, cosine_steps(10, 1.0, 0.03)),
    (0.2, 24, cosine_steps(30, 2.0, 0.02)),
)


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
        if rank:
            _second_opinion(searches[-1], quick or view)
        else:
            doubt = _funnel(searches[-1], board.standing(), quick or view)
    if len(board.standing()):
        _escalate(board, searches, doubt)
    return board.point


def _escalate(board: Board, searches: list[Pairs], doubt: float) -> None:
    target = board.target
    if sum(pairs.surprises for pairs in searches) >= max(3, 0.02 * len(board.standing())):
        doubt = max(doubt, UNRANKABLE)
        _sweep(searches)
        if not len(board.standing()):
            return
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
    for share, least, step_sizes in _STAGES:
        _widening_stage(pairs, max(least, math.ceil(share * count)), step_sizes, quick)
    repeated = pairs.nearest(max(16, math.ceil(0.12 * count)))
    before = pairs.best.flatten()[repeated]
    reached = pairs.run(repeated, pairs.from_corner, cosine_steps(30, 2.0, 0.02), momentum=0.25)
    progress = (pairs.best - pairs.clean).flatten()[repeated].clamp_min(1e-6 * pairs.board.unit)
    # A run that succeeded stopped early, which says nothing about the landscape.
    gaps = ((reached - before).abs() / progress)[pairs.board.is_standing[repeated // pairs.wanted.shape[1]]]
    return gaps.nan_to_num(0.0).quantile(0.8).item() if len(gaps) else 0.0


def _widening_stage(pairs: Pairs, count: int, step_sizes: list[float], quick: View) -> None:
    """Run the nearest pairs. If even the farthest of them fell, the ranking cut too early, so go on to the next."""
    width, tried = pairs.wanted.shape[1], torch.zeros_like(pairs.wanted, dtype=torch.bool).flatten()
    for _ in range(8):
        ranked = pairs.nearest(len(tried))
        chosen = ranked[~tried[ranked]][:count]
        tried[chosen] = True
        near, far = chosen[: len(chosen) // 2], chosen[len(chosen) // 2 :]
        pairs.run(near, pairs.from_random, step_sizes, view=quick)
        stood = pairs.board.is_standing[far // width]
        pairs.run(far, pairs.from_random, step_sizes, view=quick)
        fallen = (far // width)[stood & ~pairs.board.is_standing[far // width]].unique()
        pairs.surprises += len(fallen) if len(step_sizes) >= 10 else 0
        if not len(fallen):
            return


def _second_opinion(pairs: Pairs, quick: View) -> None:
    """Another view tries the nearest quarter of the images, and the next quarter for as long as some fall."""
    board, count = pairs.board, _share(pairs.board, 0.25, 16)
    while True:
        ranked = board.nearest(len(board))
        images, standing = ranked[pairs.runs[ranked, 0] == 0][:count], len(ranked)
        if len(images):
            _funnel(pairs, images, quick)
        if len(board.standing()) == standing:
            return


def _sweep(searches: list[Pairs]) -> None:
    """Where the ranking cannot be trusted, every image gets a long run through every view."""
    for pairs in searches:
        images = pairs.board.standing()
        likeliest = pairs.remaining()[images].argmin(1)
        pairs.run(images * pairs.wanted.shape[1] + likeliest, pairs.from_random, [0.25] * 30)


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
