"""What an attack is."""

from typing import ClassVar

from torch import Tensor

from rvbench.core.method import Method
from rvbench.core.registry import Registry
from rvbench.core.target import Target
from rvbench.core.threat import Threat


class Attack(Method):
    """Proposes one point for each image. The judge, not the attack, decides which of them succeed.

    Randomness comes from torch's global generator, which the runner seeds and restores.
    """

    shard_size: ClassVar[int] = 256  # images whose outcomes are seeded and stored together
    pooled: ClassVar[bool] = False  # true: is handed a whole shard, and splits it with `target.batches` itself
    knows_detector: ClassVar[bool] = False  # true: searches for points that a detector accepts

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        raise NotImplementedError

    def expected_passes(self, target: Target) -> int:
        """Forward passes for an image that resists, roughly; for progress bars and time estimates."""
        return 100


attacks: Registry[type[Attack]] = Registry("attack")
