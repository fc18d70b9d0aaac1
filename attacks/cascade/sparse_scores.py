"""The cascade's search from scores alone in L1 and L0. It checks what gradients found, and takes over if they fail."""

import math

import torch

from rvbench.attacks.cascade.state import SearchState
from rvbench.attacks.cascade.windows import shrinking_areas, window_search
from rvbench.attacks.losses import rivals
from rvbench.core.model import Guarded
from rvbench.core.norms import NORMS

# How much a short search from scores adds to a margin, as a share of what gradients gained before it.
_ROUGH = 0.06  # above this, gradients find local optima only
_MISLEADING = 0.6  # above this, scores alone do about as well as gradients

_MOST_PROBES = 3072  # of a larger image, this many values are drawn at random


def search_from_scores(state: SearchState, *, had_gradients: bool) -> None:
    gain = _gain_of_scores(state) if had_gradients else math.inf
    if gain <= _ROUGH and not isinstance(state.target.model, Guarded):
        return
    state.target.note("escalated", "Gradients are not enough here, so score-based search was added.")
    if gain > _MISLEADING:
        state.target.warn(
            "weak_search" if had_gradients else "no_gradients",
            f"Gradients are missing or misleading, and a search from scores is weak in {state.threat.norm}, so this "
            "figure may be too high. Return real logits, or give the model a differentiable `surrogate(x)` method.",
        )
        for image in state.active().tolist():
            _try_estimated_corners(state, image)
    for share, queries, first_area in ((1.0, 300, 0.3), (0.5, 700, 0.1), (0.25, 1500, 0.05)):
        images = state.nearest(max(8, math.ceil(share * len(state.active()))))
        window_search(state, images, state.points[images], shrinking_areas(queries, first_area, 0.005))


def _gain_of_scores(state: SearchState) -> float:
    """Try the nearest images and some random ones, and return the upper quartile of their gains."""
    images = state.sample(8, 8)
    before = state.margins[images]
    _, after = window_search(state, images, state.points[images], shrinking_areas(100, 0.1, 0.01))
    gains = (after - before) / (before - state.clean_margin[images]).clamp_min(1e-6 * state.unit)
    # Scores that nothing moves are no sign that the gradients were right.
    return gains.where(after > state.clean_margin[images], math.inf).nan_to_num(0.0, 1e30).quantile(0.75).item()


@torch.no_grad()
def _try_estimated_corners(state: SearchState, image: int) -> None:
    """Move each value alone to its far end, and try each target's best corner for the slopes that this shows."""
    x, y, norm = state.x[image, None], state.y[image, None], NORMS[state.threat.norm]
    logits = state.real.forward(x, 1).logits[0]
    wanted, moves = rivals(logits, y, 9)[0], norm.probe_moves(x, x, state.threat.eps).flatten()
    slopes, values = x.new_zeros(len(wanted), len(moves)), torch.randperm(len(moves), device=x.device)[:_MOST_PROBES]
    for part in state.target.batches(len(values)):
        moved = values[part, None]
        probes = x.flatten(1).repeat(len(moved), 1).scatter_add_(1, moved, moves[moved])
        change = state.real.forward(probes.view(-1, *x.shape[1:]), 1).logits[0] - logits
        slopes[:, values[part]] = ((change[:, wanted] - change[:, y]) / moves[moved]).T.to(slopes)
    centres = x.repeat(len(wanted), 1, 1, 1)
    corners, images = norm.corner(centres, slopes.view_as(centres), state.threat.eps), torch.full_like(wanted, image)
    for part in state.target.batches(len(wanted)):
        state.offer(images[part], corners[part], state.measure(images[part], corners[part]))
