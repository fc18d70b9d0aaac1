"""A model whose last output means that it refuses to answer."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rvbench.core.errors import UserError
from rvbench.core.model import Guarded, as_logits
from rvbench.models.named import as_module


class RejectClass(Guarded):
    """`model` has an output for each class and a last one, and refuses an image where that one is the highest."""

    def __init__(self, model: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.model = as_module(model)
        self.randomized = getattr(model, "randomized", False)

    def guarded(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return _split(self.model(x), len(x))

    def guarded_surrogate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return _split((getattr(self.model, "surrogate", None) or self.model)(x), len(x))


def _split(output: Any, batch: int) -> tuple[Tensor, Tensor]:
    scores = as_logits(output, batch)
    if scores.shape[1] < 3:
        raise UserError("RejectClass needs a model with outputs for at least 2 classes, and one more for refusing.")
    return scores[:, :-1], scores[:, -1] - scores[:, :-1].amax(1)
