from typing import Literal

from torch import Tensor

from rvbench.attacks.base import Attack, attacks
from rvbench.attacks.cascade.deterministic import attack_deterministic
from rvbench.attacks.cascade.randomized import attack_randomized
from rvbench.attacks.cascade.sparse import attack_sparse
from rvbench.attacks.cascade.sparse_randomized import attack_sparse_randomized
from rvbench.attacks.gradients.fast_copy import drop_half_copies
from rvbench.attacks.gradients.safe_backward import gradient_errors
from rvbench.core.norms import NORMS
from rvbench.core.target import Target
from rvbench.core.threat import Threat


@attacks.register("cascade")
class Cascade(Attack):
    """Spends its passes where an image is about to fall, and escalates by itself where gradients mislead."""

    citation = "rvbench"
    version = 3
    shard_size = 1024
    pooled = True
    knows_detector = True
    allows_for_rounding = True
    norms = ("linf", "l2", "l1", "l0")

    effort: Literal["standard", "thorough"] = "standard"  # thorough: many more restarts, for a figure to publish

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        if NORMS[threat.norm].is_sparse:
            search = attack_sparse_randomized if target.randomized else attack_sparse
        else:
            search = attack_randomized if target.randomized else attack_deterministic
        with gradient_errors(ignored=False):  # it searches only on views whose gradient it has tried
            points = search(target, x, y, threat, thorough=self.effort == "thorough")
        if target.ledger.non_finite and drop_half_copies(target):  # rounding may be the only cause
            target.ledger.non_finite = False
            target.ledger.notes[:] = [note for note in target.ledger.notes if note.code != "half_precision"]
            return self(target, x, y, threat)
        return points

    def expected_passes(self, target: Target) -> int:
        if self.effort == "thorough":
            return 1200 if target.randomized else 450
        return 450 if target.randomized else 50
