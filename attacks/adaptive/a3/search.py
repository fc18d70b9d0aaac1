"""The search for one attack: TPE, then successive halving."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rvbench.attacks.adaptive.a3.space import FIRST_TRIALS, Candidate
from rvbench.core.seeds import draw_seed

if TYPE_CHECKING:
    from optuna import Trial

Scored = tuple[float, Candidate]


def sample(pool: Tensor, count: int) -> Tensor:
    return pool[torch.randperm(len(pool), device=pool.device)[:count]]


def tpe_trials(
    suggest: Callable[["Trial"], Candidate], score: Callable[[Candidate], float], trials: int
) -> Iterator[Scored]:
    """As published, 20 in every 64 trials come before TPE starts to learn from the scores."""
    import optuna

    sampler = optuna.samplers.TPESampler(seed=draw_seed(), n_startup_trials=max(2, trials * 20 // 64))
    with _silent_optuna():
        study = optuna.create_study(direction="maximize", sampler=sampler)
    for values in FIRST_TRIALS:
        study.enqueue_trial(values | {"network": 0})
    for _ in range(trials):
        with _silent_optuna():
            trial = study.ask()
            candidate = suggest(trial)
            study.tell(trial, value := score(candidate))
        yield value, candidate


def halving_rounds(trials: int, samples: int) -> Iterator[tuple[int, int]]:
    """How many candidates each round keeps, a quarter of those before, and on how many images, twice as many."""
    while (trials := trials // 4) > 1:
        yield trials, samples
        samples *= 2


def successive_halving(
    scored: list[Scored], score: Callable[[Candidate, Tensor], float], pool: Tensor, samples: int
) -> Candidate:
    """Each round scores the best candidates so far on a new sample."""
    for kept, size in halving_rounds(len(scored), samples):
        best, rows = sorted(scored, key=lambda each: -each[0])[:kept], sample(pool, size)
        scored = [((old + score(candidate, rows)) / 2, candidate) for old, candidate in best]
    return max(scored, key=lambda each: each[0])[1]


@contextmanager
def _silent_optuna() -> Iterator[None]:
    from optuna import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
