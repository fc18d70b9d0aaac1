import torch
from torch import Tensor

from rvbench.attacks.base import Attack, attacks
from rvbench.attacks.external.autoattack_stages import library_for
from rvbench.attacks.gradients.fast_copy import fast_copy
from rvbench.attacks.losses import targeted_margin
from rvbench.core.target import Target
from rvbench.core.threat import Threat


@attacks.register("minimum_margin")
class MinimumMargin(Attack):
    """Short runs of Auto-PGD on the logit margin of the likeliest wrong classes, one class after another."""

    citation = "Gao et al., ICML 2022"
    version = 2

    targets: int = 3  # the defaults are the paper's MM3; MM+ has 9 targets and 100 steps
    steps: int = 20
    draws: int = 10  # logits averaged over a randomised model

    def __post_init__(self) -> None:
        self.require_positive("targets", "steps", "draws")

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        if target.randomized:
            target.warn("single_draws", "The attack stops at the first lucky draws, so this figure is too high.")
        fast = fast_copy(target, x)
        apgd = library_for(lambda points: fast.draws(points, self.draws).mean(0), threat, x.device).apgd_targeted
        apgd.n_target_classes, apgd.n_iter = min(self.targets, target.num_classes - 1), self.steps
        # The library derives the steps at which it halves the step size when it is built.
        apgd.n_iter_2, apgd.n_iter_min, apgd.size_decr = (
            max(1, int(share * self.steps)) for share in (0.22, 0.06, 0.03)
        )
        apgd.dlr_loss_targeted = lambda logits, labels: targeted_margin(logits, labels, apgd.y_target)
        with torch.no_grad():
            points = apgd.perturb(x, y).detach()
        return torch.where(points.isfinite(), points, x)

    def expected_passes(self, target: Target) -> int:
        return self.targets * (self.steps + 2) * (self.draws if target.randomized else 1)
