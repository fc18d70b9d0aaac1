"""AutoAttack, and each of its four stages alone. Their budgets are the authors' and cannot be set."""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from rvbench.attacks.base import Attack, attacks
from rvbench.attacks.external.autoattack_stages import EOT_DRAWS, StageName, most_harmful, run_stage, square_fits
from rvbench.attacks.external.single_runs import run_square
from rvbench.attacks.gradients.fast_copy import fast_copy
from rvbench.attacks.losses import margin
from rvbench.attacks.queries import Oracle, QueryAttack
from rvbench.core.errors import UserError
from rvbench.core.target import Target
from rvbench.core.threat import Threat, per_image

_FORWARD_PASSES = {"apgd-ce": 103, "apgd-dlr": 103, "apgd-t": 920, "fab-t": 1829, "square": 5004}


class StagedAttack(Attack):
    """Each stage attacks the images that the stages before it did not break."""

    citation = "Croce and Hein, ICML 2020"
    version = 2
    pooled = True
    norms = ("linf", "l2", "l1")
    stages: ClassVar[tuple[StageName, ...]]

    def stages_for(self, target: Target) -> tuple[StageName, ...]:
        return self.stages

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        fast, points, active = fast_copy(target, x), x.clone(), torch.arange(len(x), device=x.device)
        for index, stage in enumerate(self.stages_for(target)):
            fooled = torch.zeros_like(active, dtype=torch.bool)
            for part in target.batches(len(active), EOT_DRAWS):
                rows = active[part]
                found = run_stage(stage, fast, x[rows], y[rows], threat)
                if stage == "fab-t" and not target.randomized:
                    found = _past_the_boundary(target, found, x[rows], y[rows], threat)
                points[rows] = (
                    most_harmful(fast, [points[rows], found], y[rows]) if target.randomized and index else found
                )
                with torch.no_grad():
                    draws = (target.draws(points[rows], EOT_DRAWS) for _ in range(3 if target.randomized else 1))
                    fooled[part] = torch.cat([logits.argmax(-1) != y[rows] for logits in draws]).all(0)
            active = active[~fooled]
        return points

    def expected_passes(self, target: Target) -> int:
        return sum(_FORWARD_PASSES[stage] for stage in self.stages_for(target)) * (
            EOT_DRAWS if target.randomized else 1
        )


@torch.no_grad()
def _past_the_boundary(target: Target, found: Tensor, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    """FAB ends on the boundary, where rounding in another batch could undo it; go a little further where that helps."""
    further = threat.project(x + 1.01 * (found - x), around=x)
    return torch.where(per_image(margin(target(further), y) > margin(target(found), y)), further, found)


@attacks.register("autoattack")
class AutoAttack(StagedAttack):
    """The authors' standard AutoAttack; its `rand` version on a randomised model."""

    stages = ("apgd-ce", "apgd-t", "fab-t", "square")

    averaged: bool = True  # false: attack a randomised model as if it were not, as Lin et al. seem to have done

    def stages_for(self, target: Target) -> tuple[StageName, ...]:
        return ("apgd-ce", "apgd-dlr") if target.randomized and self.averaged else self.stages

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        if target.randomized and not self.averaged:
            target.warn("single_draws", "The attack stops at one lucky draw, so this figure is too high.")
            target = replace(target, randomized=False)
        if target.randomized:
            target.note(
                "substituted",
                f"The model is randomised, so this is the rand version: APGD-CE and APGD-DLR with {EOT_DRAWS} draws a "
                "step. Each image's highest-loss point is scored on fresh draws.",
            )
        return super().__call__(target, x, y, threat)

    def expected_passes(self, target: Target) -> int:
        return super().expected_passes(target if self.averaged else replace(target, randomized=False))


@attacks.register("apgd_ce")
class APGDCrossEntropy(StagedAttack):
    """Auto-PGD on the cross-entropy, 100 steps; in L1, 5 such runs."""

    stages = ("apgd-ce",)


@attacks.register("apgd_t")
class APGDTargeted(StagedAttack):
    """Auto-PGD on the targeted DLR loss, 100 steps for each of 9 targets; in L1, of 5."""

    stages = ("apgd-t",)


@attacks.register("fab")
class FAB(StagedAttack):
    """Targeted Fast Adaptive Boundary attack, 100 steps for each of 9 targets."""

    stages = ("fab-t",)


@attacks.register("square")
class Square(StagedAttack, QueryAttack):
    """Random search on square windows, from scores alone, 5,000 queries."""

    citation = "Andriushchenko, Croce, Flammarion and Hein, ECCV 2020"
    stages = ("square",)

    def search(self, oracle: Oracle) -> None:
        """With the settings that it has in AutoAttack. It drops an image whose margin is negative."""
        x, threat = oracle.x, oracle.threat
        if not square_fits(threat, *x.shape[2:]):
            raise UserError(f"The authors' Square fails in {threat.norm} at this image size. Use window_search.")

        def margin_and_loss(points: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            logits, _ = oracle.ask(threat.project(points.nan_to_num(0.0), around=x[rows]), rows)
            return 2.0 * oracle.is_open[rows] - 1, -margin(logits, oracle.y[rows]).float()

        run_square(margin_and_loss, threat.around(x), n_queries=oracle.budget, p_init=0.8, resc_schedule=False)
