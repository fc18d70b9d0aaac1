"""Restarts on the pairs that a luckier or a finer run could still break."""

import math
from collections.abc import Sequence

from torch import Tensor

from rvbench.attacks.ascent import cosine_steps
from rvbench.attacks.cascade.pairs import Pairs, Runs, Start
from rvbench.attacks.cascade.state import SearchState
from rvbench.attacks.cascade.windows import fine_areas, parallel_window_search, window_search

# Disagreement is how much further another search got, as a share of the progress made before it.
UNEVEN = 0.03  # above this, a second look at the nearest images pays
ROUGH = 0.06  # above this, gradients find local optima only
MISLEADING = 0.6  # above this, scores alone do about as well as gradients

_MOST_ROUNDS = 16
_THOROUGH_PASSES = 480  # in all, for each image that resists; AutoAttack takes about 9,800

# The rounds take these in turn, since each gets further on some images.
_SOFTNESS = ((0.4, 0.005), None, (0.15, 0.005), (1.5, 0.01))
_POLISHES = ((None, 0.7), ((0.03, 0.002), 0.0), (None, 0.0), ((0.03, 0.002), 0.7))  # softness and smoothing


def restart_nearest(state: SearchState, searches: list[Pairs], disagreement: float, gain_of_scores: float) -> bool:
    """Restart until several rounds in a row break no image. Returns whether it came to that."""
    idle, was_late = 0, sum(pairs.broken_late for pairs in searches) >= max(3, 0.02 * len(state.active()))
    for turn in range(_MOST_ROUNDS):
        active, rough, uneven = len(state.active()), disagreement > ROUGH, was_late or disagreement > UNEVEN
        patience = 4 if rough else 3 if disagreement > UNEVEN else 2 if was_late else 1
        if not active or idle >= max(patience, len(searches)):
            return True
        if rough and gain_of_scores <= MISLEADING:
            state.target.note("escalated", "Restarts disagree, so score-based search and more restarts were added.")
        count = state.share(max(0.05, 0.2 * 0.7**idle) if uneven else 0.06, 12 if rough else 8)
        if searches:
            lap, view = divmod(turn, len(searches))
            pairs = searches[view]
            starts = [pairs.from_stripes if lap % 2 else pairs.from_blocks]
            starts += [pairs.from_near_best] if rough or not pairs.widths else []
            chosen = pairs.nearest(count, within=max(0.2, 5 * disagreement), run_penalty=disagreement / 24)
            disagreement = max(disagreement, min(2 * _explore(pairs, chosen, starts, lap), 1.0))
            _polish(pairs, max(8, 2 * count // 3), lap, within=max(0.05, 2 * disagreement))
        if gain_of_scores > ROUGH:
            images = state.nearest(count, within=max(0.15, 5 * gain_of_scores))
            window_search(state, images, state.points[images], fine_areas(200))
        elif disagreement > UNEVEN and idle % 2:
            parallel_window_search(state, state.nearest(count, within=0.15), fine_areas(144), together=8)
        idle = 0 if len(state.active()) < active else idle + 1
    return idle > 0


def restart_thoroughly(state: SearchState, searches: list[Pairs], spent: int) -> None:
    """Go on, from every pair down to the nearest few, until the budget is used. `spent` passes count towards it."""
    ledger = state.target.ledger
    before = ledger.forward + ledger.backward
    for pairs in searches[:1]:
        every = pairs.columns(state.active(), 0)
        pairs.run([Runs(every, pairs.from_blocks)], [1.0, 0.6, 0.3], view=pairs.quick, softness=(0.5, 0.15))
        pairs.transfer().to_all(patience=1)
        if state.broken_by_transfer >= 3:
            _look_for_weak_spots(pairs)
    for turn in range(64):
        active = len(state.active())
        budget = max(_THOROUGH_PASSES * active - spent, 100 * active)
        if not active or ledger.forward + ledger.backward - before >= budget:
            return
        count = state.share(max(0.1, 0.7**turn), 8)
        if searches:
            lap, view = divmod(turn, len(searches))
            pairs = searches[view]
            starts = (pairs.from_stripes, pairs.from_near_best) if lap % 2 else (pairs.from_diverse_output,)
            _explore(pairs, pairs.nearest(count, run_penalty=0.002), starts, lap + lap // 4, steps=30)
            _polish(pairs, max(8, count // 2), lap, within=0.15)
        if not searches:
            images = state.nearest(count)
            window_search(state, images, state.points[images], fine_areas(200))
        elif turn % 3 == 2:
            parallel_window_search(state, state.nearest(max(4, count // 2)), fine_areas(144), together=8)


def _look_for_weak_spots(pairs: Pairs) -> None:
    """No ranking foretells which pair will find one, so all of them run, whatever the budget."""
    state = pairs.state
    for lap in range(8):
        images = state.active()
        every = Runs(pairs.columns(images, 0), pairs.from_blocks if lap % 2 else pairs.from_corner)
        pairs.run([every], cosine_steps(12, 2.0, 0.1), view=pairs.quick)
        pairs.transfer().to_all(patience=1)
        if len(state.active()) == len(images):
            return


def _explore(pairs: Pairs, chosen: Tensor, starts: Sequence[Start], lap: int, steps: int = 15) -> float:
    """Many short runs from unlike starts find more than a few long ones. Returns what they add to the luckier pairs."""
    before, progress = pairs.best.flatten()[chosen], pairs.progress().flatten()[chosen]
    groups, softness = [Runs(chosen, start) for start in starts], _SOFTNESS[lap % len(_SOFTNESS)]
    pairs.run(groups, cosine_steps(steps, 0.9, 0.03), view=pairs.quick, softness=softness)
    gains = (pairs.best.flatten()[chosen] - before) / progress
    return gains.nan_to_num(0.0).quantile(0.7).item() if len(gains) >= 4 else 0.0


def _polish(pairs: Pairs, count: int, lap: int, within: float = math.inf) -> None:
    """Small steps in full precision. Summed gradients follow a ridge of a ReLU network, where single ones zigzag."""
    chosen = pairs.nearest(count, within=within, run_penalty=0.001)
    softness, smoothing = _POLISHES[lap % len(_POLISHES)]
    pairs.run([Runs(chosen, pairs.from_best)], cosine_steps(20, 0.2, 0.005), softness=softness, smoothing=smoothing)
