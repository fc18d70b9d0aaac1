"""The cascade in L1 and L0 on a randomised model: short runs for each class, then longer ones on more draws."""

from functools import partial

import torch
from torch import Tensor

from rvbench.attacks.cascade.randomized import RandomizedState, attack_randomized
from rvbench.attacks.cascade.sparse import warn_of_detector
from rvbench.attacks.gradients.candidates import candidate_views
from rvbench.attacks.gradients.views import ANY_CLASS, rank_views
from rvbench.attacks.losses import rivals
from rvbench.attacks.sparse_ascent import falling_steps, sparse_search
from rvbench.core.target import Target
from rvbench.core.threat import Threat

_SETTLED = 3.0  # a rating, which is a margin's mean divided by its deviation between draws


def attack_sparse_randomized(target: Target, x: Tensor, y: Tensor, threat: Threat, *, thorough: bool) -> Tensor:
    warn_of_detector(target, threat)
    state, trial = RandomizedState(target, x, y, threat), slice(max(1, min(24, target.batch_size // 2)))
    views = rank_views(candidate_views(target, x[trial], y[trial]), state.real, x[trial], y[trial], threat, state.unit)
    if not views:
        return attack_randomized(target, x, y, threat, thorough=thorough)  # it estimates gradients, and warns
    if views[0].description:
        target.note("escalated", f"Searched on {views[0].description}.")

    def search(images: Tensor, wanted: Tensor, starts: Tensor, step_sizes: list[float], draws: int) -> None:
        for part in target.batches(len(images), draws):
            rows = images[part]
            objective = views[0].objective(y[rows], wanted[part], state.unit, draws)
            # The best point of a run is mostly its luckiest, so the last one is taken.
            points = sparse_search(objective, threat, x[rows], starts[part], step_sizes).last
            state.offer_on_same_draws(rows, wanted[part], points, max(8, 2 * draws))

    def improve(wanted: Tensor, step_sizes: list[float], draws: int, least_rating: float = -torch.inf) -> None:
        images = state.rated(least_rating, _SETTLED)
        search(images, wanted[images], state.points[images], step_sizes, draws)

    for wanted in rivals(state.mean_logits, y, 9).T:
        improve(wanted, falling_steps(5, 1.0, 0.15), 2)
    for _ in range(4 if thorough else 1):
        improve(state.wanted, falling_steps(30), 4)
    state.transfer(views[0], partial(search, step_sizes=falling_steps(10), draws=2))
    improve(torch.full_like(y, ANY_CLASS), falling_steps(20, 0.3), 12, -_SETTLED)
    return state.points
