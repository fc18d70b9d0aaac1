import torch
from torch import Tensor

from rvbench.attacks.ascent import geometric_steps
from rvbench.attacks.base import Attack, attacks
from rvbench.attacks.gradients.fast_copy import fast_copy
from rvbench.attacks.gradients.goals import Goal, Outputs
from rvbench.attacks.gradients.views import View, plain_view
from rvbench.attacks.windows import search_windows
from rvbench.core.norms import NORMS
from rvbench.core.seeds import draw_seed, seeded
from rvbench.core.target import Target
from rvbench.core.threat import Threat, per_image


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

    @torch.no_grad()
    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        view = (
            self._on_fixed_draws(target) if target.randomized else plain_view(fast_copy(target, x, safe_backward=False))
        )
        clean = [(view.forward(x[part], 1), y[part]) for part in target.batches(len(x))]
        goal, norm = Goal.of(target, torch.cat([outputs.logits[0] for outputs, _ in clean]), y), NORMS[threat.norm]
        before = torch.cat([goal.margin(*each)[0] for each in clean]).float()
        # Fooling the fixed draws of a randomised model says little about fresh ones.
        stop_above = torch.inf if target.randomized else goal.room(target)
        images, best = (~(before > stop_above)).nonzero().flatten(), x.clone()
        stripes = norm.corner(x[images], torch.randn_like(x[images][:, :, :1]).sign().expand_as(x[images]), threat.eps)

        def search(batch: Tensor, start: Tensor) -> Tensor:
            points, margins = search_windows(
                lambda rows, points: goal.margin(view.forward(points, 1), y[batch[rows]])[0].float(),
                lambda rows, points, window: norm.window_proposal(x[batch[rows]], points, window, threat.eps),
                start,
                geometric_steps(self.queries, 0.3, 0.005),
                stop_above,
            )
            return points.where(per_image(margins > before[batch]), x[batch])

        for part in target.batches(len(images)):
            best[images[part]] = search(images[part], stripes[part])
        return best

    def _on_fixed_draws(self, target: Target) -> View:
        seed, plain = draw_seed(), plain_view(target)

        def forward(points: Tensor, draws: int) -> Outputs:
            with seeded(seed):
                _, logits, alarm, _ = plain.forward(points, self.draws)
            mean = logits.mean(0, keepdim=True)
            return Outputs(mean, mean, None if alarm is None else alarm.mean(0, keepdim=True))

        return View(forward)

    def expected_passes(self, target: Target) -> int:
        return self.queries * (self.draws if target.randomized else 1)
