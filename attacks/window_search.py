import torch
from torch import Tensor

from rvbench.attacks.base import Attack, attacks
from rvbench.attacks.cascade.state import SearchState
from rvbench.attacks.cascade.windows import shrinking_areas, stripes, window_search
from rvbench.attacks.gradients.views import Outputs, View, plain_view
from rvbench.core.seeds import draw_seed, seeded
from rvbench.core.target import Target
from rvbench.core.threat import Threat


@attacks.register("window_search")
class WindowSearch(Attack):
    """A short search on square windows from scores alone: the audit's black-box attack."""

    citation = "After Andriushchenko, Croce, Flammarion and Hein, ECCV 2020"
    pooled = True
    knows_detector = True

    queries: int = 500
    draws: int = 2  # of a randomised model, the same ones for every query

    def __post_init__(self) -> None:
        self.require_positive("queries", "draws")

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        state = SearchState(target, x, y, threat, self._on_fixed_draws(target) if target.randomized else None)
        if target.randomized:
            state.stop_above = torch.inf  # fooling these draws says little about fresh ones
        images = state.active()
        window_search(state, images, stripes(state, images), shrinking_areas(self.queries, 0.3, 0.005))
        return state.points

    def _on_fixed_draws(self, target: Target) -> View:
        seed, plain = draw_seed(), plain_view(target)

        def forward(points: Tensor, draws: int) -> Outputs:
            with seeded(seed):
                _, logits, alarm = plain.forward(points, self.draws)
            mean = logits.mean(0, keepdim=True)
            return Outputs(mean, mean, None if alarm is None else alarm.mean(0, keepdim=True))

        return View(forward)

    def expected_passes(self, target: Target) -> int:
        return self.queries * (self.draws if target.randomized else 1)
