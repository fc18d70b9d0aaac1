from torch import Tensor

from rvbench.attacks.base import Attack, attacks
from rvbench.attacks.cascade.deterministic import attack_deterministic
from rvbench.attacks.cascade.randomized import attack_randomized
from rvbench.attacks.cascade.sparse import attack_sparse
from rvbench.attacks.cascade.sparse_randomized import attack_sparse_randomized
from rvbench.core.norms import NORMS
from rvbench.core.target import Target
from rvbench.core.threat import Threat


@attacks.register("cascade")
class Cascade(Attack):
    """Spends its passes where an image is about to fall, and escalates by itself where gradients mislead."""

    citation = "rvbench"
    shard_size = 512
    pooled = True
    knows_detector = True
    norms = ("linf", "l2", "l1", "l0")

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        if NORMS[threat.norm].is_sparse:
            return (attack_sparse_randomized if target.randomized else attack_sparse)(target, x, y, threat)
        return (attack_randomized if target.randomized else attack_deterministic)(target, x, y, threat)

    def expected_passes(self, target: Target) -> int:
        return 450 if target.randomized else 100
