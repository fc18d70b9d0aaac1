"""The cascade in L1 and L0 on a deterministic model. It looks at the model through the same views as in other norms."""

import math
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from rvbench.attacks.cascade.pairs import Pairs, Runs
from rvbench.attacks.cascade.sparse_scores import search_from_scores
from rvbench.attacks.cascade.state import SearchState
from rvbench.attacks.cascade.transfer import warn_if_transfer_paid
from rvbench.attacks.gradients.candidates import candidate_views
from rvbench.attacks.gradients.views import INNER_LOGITS, rank_views
from rvbench.attacks.sparse_ascent import falling_steps, sparse_search
from rvbench.core.model import Guarded
from rvbench.core.norms import NORMS
from rvbench.core.target import Target
from rvbench.core.threat import Threat

# Each stage has a number of pairs for each active image, a least number of pairs, its steps, and its widening.
# Smooth networks fall best to runs within the ball, and those that threshold their input to runs that start far out.
_STAGES = ((3.0, 64, 6, 1), (3.0, 64, 10, 100), (1.0, 32, 20, 1), (1.0, 32, 20, 3), (0.7, 24, 60, 100))
_WIDENINGS = (3, 100, 1, 30)  # of the restarts, in turn


def attack_sparse(target: Target, x: Tensor, y: Tensor, threat: Threat, *, thorough: bool) -> Tensor:
    warn_of_detector(target, threat)
    state = SearchState(target, x, y, threat)
    trial = state.active()[: min(24, target.batch_size)]
    if not len(trial) or not threat.eps:
        return x
    candidates = candidate_views(target, x[trial], y[trial])
    inner = [view for view in candidates if view.description == INNER_LOGITS and not view.error]
    if inner and state.is_saturated():
        state = SearchState(target, x, y, threat, inner[0])
    searches = []
    for view in rank_views(candidates, state.real, x[trial], y[trial], threat, state.unit)[:3]:
        if view.description:
            target.note("escalated", f"Searched on {view.description}.")
        searches.append(Pairs(state, view))
        _run_stages(searches[-1])
    _transfer(searches)
    active = len(state.active())
    _restart_nearest(state, searches, cycles=4 if thorough else 1)
    if len(state.active()):
        search_from_scores(state, had_gradients=bool(searches))
    if len(state.active()) < active:
        _transfer(searches)
    warn_if_transfer_paid(target, state.broken_by_transfer, len(state.active()))
    return state.points


def warn_of_detector(target: Target, threat: Threat) -> None:
    if isinstance(target.model, Guarded):
        target.warn(
            "sparse_detector",
            f"Steps in {threat.norm} change few pixels by a lot, so they easily miss points that a detector accepts. "
            "This figure may be too high.",
        )


def _run(pairs: Pairs, runs: Runs, step_sizes: Sequence[float], widening: float = 1) -> None:
    """Search on each pair whose image is not yet broken, at first in a ball that is `widening` times too large."""
    state, view, width = pairs.state, pairs.view, pairs.wanted.shape[1]
    waiting, threat, stop_above = runs.pairs, state.threat, state.stop_above + view.error
    for part in state.target.batches(len(waiting)):
        batch = waiting[part][state.is_active[waiting[part] // width]]
        if not len(batch):
            continue
        x, images = state.x[batch // width], batch // width
        objective = view.objective(state.y[images], pairs.wanted.flatten()[batch], state.unit)
        start = runs.start(images)
        found = sparse_search(objective, threat, x, start, step_sizes, widening=widening, stop_above=stop_above)
        state.offer(images, found.point, state.checked(images, found.point, found.margin, view))
        pairs.enter(batch, found.best_loss)


def _run_from_random(pairs: Pairs, chosen: Tensor, steps: int, widening: float) -> None:
    x, threat = pairs.state.x, pairs.state.threat
    runs = Runs(chosen, lambda images: NORMS[threat.norm].random_point(x[images], widening * threat.eps))
    step_sizes = falling_steps(steps, 0.3, 0.02) if threat.norm == "l1" and widening > 1 else falling_steps(steps)
    _run(pairs, runs, step_sizes, widening)


def _transfer(searches: list[Pairs]) -> None:
    for pairs in searches[:1]:
        pairs.transfer(partial(_run, pairs, step_sizes=falling_steps(10))).to_all()


def _nearest(pairs: Pairs, share: float, least: int, run_penalty: float = 0.0) -> Tensor:
    return pairs.nearest(max(least, math.ceil(share * len(pairs.state.active()))), run_penalty=run_penalty)


def _run_stages(pairs: Pairs) -> None:
    """Every pair gets the step that would be best on a linear model. Ever fewer then get ever longer runs."""
    _run(pairs, Runs(pairs.columns(pairs.state.active(), 0), pairs.from_clean), [1.0])
    for share, least, steps, widening in _STAGES:
        _run_from_random(pairs, _nearest(pairs, share, least), steps, widening)


def _restart_nearest(state: SearchState, searches: list[Pairs], cycles: int) -> None:
    """Restart on the nearest pairs, through each view in turn, until `cycles` turns of all widenings break no image."""
    idle = 0
    for turn in range(16 * cycles if searches else 0):
        pairs, active = searches[turn % len(searches)], len(state.active())
        chosen = _nearest(pairs, 0.25, 12, run_penalty=0.02)
        widening = _WIDENINGS[turn // len(searches) % len(_WIDENINGS)]
        _run_from_random(pairs, chosen, 60, widening)
        idle = idle + 1 if len(state.active()) == active else 0
        if idle == cycles * len(_WIDENINGS):
            return
