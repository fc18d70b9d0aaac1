"""What an attack is."""

from typing import ClassVar

from torch import Tensor

from rvbench.core.errors import UserError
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
    knows_goals: ClassVar[bool] = False  # true: follows `target.targeted` and `target.eight_bit` itself
    allows_for_rounding: ClassVar[bool] = False  # true: searches on until a margin is above `target.rounding`
    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")  # those that it works in; the runner refuses any other

    @classmethod
    def require_norm(cls, name: str, norm: str) -> None:
        """Refuse a norm that this attack does not support. `name` is what the user called the attack."""
        if norm not in cls.norms:
            known = " and ".join(filter(None, [", ".join(cls.norms[:-1]), cls.norms[-1]]))
            raise UserError(
                f"{name} works in {known}, but the threat is {norm}. Use --norm {cls.norms[0]} or another attack."
            )

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        raise NotImplementedError

    def expected_passes(self, target: Target) -> int:
        """Roughly how many forward passes an image that resists takes. Progress bars and time estimates use it."""
        return 100

    def expected_shard_passes(self, target: Target, images: int) -> int:
        """The same for so many images of one shard, which is not in proportion to them if they share a search."""
        return images * self.expected_passes(target)


attacks: Registry[type[Attack]] = Registry("attack")
