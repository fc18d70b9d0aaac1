from itertools import count

from torch import Tensor

from rvbench.attacks.ascent import LossAndMargin, Objective, cosine_steps, search
from rvbench.attacks.base import Attack, attacks
from rvbench.attacks.best_points import BestPoints
from rvbench.attacks.gradients.safe_backward import with_safe_backward
from rvbench.attacks.losses import logit_of, margin, without_class
from rvbench.core.target import Target
from rvbench.core.threat import Threat


@attacks.register("pma")
class PMA(Attack):
    """Raises the margin between probabilities, after half a run on one of its two terms alone."""

    citation = "Xie et al., arXiv 2411.15210"
    norms = ("linf",)

    steps: int = 100  # in each of the two runs of a restart
    restarts: int = 1
    draws: int = 10  # gradients averaged over a randomised model

    def __post_init__(self) -> None:
        self.require_positive("steps", "restarts", "draws")

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        """The authors' first step raises the right class, which seems a slip. Here it is like the next ones."""
        target, best, half = with_safe_backward(target, x), BestPoints(target, x), self.steps // 2
        step_sizes = cosine_steps(half, 2.0) + cosine_steps(self.steps - half, 2.0)
        for run in range(2 * self.restarts):
            if not len(rows := best.active()):
                break
            objective = self._objective(target, y[rows], half, raises_rival=bool(run % 2))
            start = threat.random_point(x[rows])
            found = search(objective, threat.around(x[rows]), start, step_sizes, stop_above=best.stop_above)
            best.offer(rows, found.point, found.margin)
        return best.points

    def _objective(self, target: Target, y: Tensor, half: int, *, raises_rival: bool) -> Objective:
        steps = count()

        def objective(points: Tensor, rows: Tensor) -> LossAndMargin:
            logits = target.draws(points, self.draws)
            chances = logits.softmax(-1)
            own, rival = logit_of(chances, y[rows]), without_class(chances, y[rows]).amax(-1)
            loss = rival - own if next(steps) >= half else rival if raises_rival else -own
            return LossAndMargin(loss.mean(0), margin(logits.detach(), y[rows]).mean(0))

        return objective

    def expected_passes(self, target: Target) -> int:
        return 2 * self.restarts * self.steps * (self.draws if target.randomized else 1)
