"""Which of the things that a model returns are its logits. Where that would be a guess, the model is refused."""

from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rvbench.core.errors import UserError
from rvbench.core.model import Guarded, are_alike, as_logits
from rvbench.core.target import Target
from rvbench.evaluation.judge import require_finite_logits
from rvbench.models.rejection import RejectClass


def unambiguous_scores(target: Target, x: Tensor, y: Tensor, classes: int) -> Tensor:
    """The first scores in a tuple count, unless others have their shape or get more of these images right."""
    outputs: list[Any] = []
    scores = target.through(partial(_noting_outputs, target.model, outputs), x)
    require_finite_logits(target, "on clean images")
    for output in outputs:
        if not isinstance(output, tuple | list) or hasattr(output, "logits"):
            continue
        taken = as_logits(output, len(x))
        for other in _scores_in(output, len(x)):
            if other.shape == taken.shape:
                is_rival = not _say_the_same(taken, other)
            else:
                is_rival = other.shape[1] >= classes and (
                    taken.shape[1] < classes or _right(other, y) > _right(taken, y)
                )
            if is_rival:
                raise UserError(
                    f"The model returns two outputs that could each be the logits, with {taken.shape[1]} and "
                    f"{other.shape[1]} values an image. Return only the one to score, or a dict that has it under the "
                    "key 'logits'. A function can pick it too, like `lambda x: model(x)[-1]`."
                )
    return scores


def _noting_outputs(model: nn.Module, outputs: list[Any], x: Tensor) -> Any:
    """A guarded model has picked its logits already, unless `RejectClass` did that for it."""
    with ExitStack() as stack:
        for part in model.modules():
            if isinstance(part, RejectClass) and not isinstance(part.model, torch.jit.ScriptModule):
                stack.enter_context(part.model.register_forward_hook(lambda _, __, output: outputs.append(output)))
        output = model(x)
    if not isinstance(model, Guarded):
        outputs.append(output)
    return output


def _scores_in(output: Any, batch: int) -> list[Tensor]:
    found = []
    for item in tree_leaves(output):
        if isinstance(item, Tensor) and item.is_floating_point() and item.ndim:
            with suppress(UserError):
                found.append(as_logits(item, batch))
    return found


def _say_the_same(first: Tensor, second: Tensor) -> bool:
    """As logits do beside their own softmax or its logarithm. Equal answers on a few images would show too little."""
    one, other = first.float().softmax(1), second.float().softmax(1)
    last = slice(-1 if first.shape[1] == 2 else None, None)  # a single probability was padded with a 0
    pairs = (one, other), (one[:, last], second.float()[:, last]), (other[:, last], first.float()[:, last])
    return any(are_alike(*pair, 1e-3) for pair in pairs)


def _right(scores: Tensor, y: Tensor) -> int:
    return int((scores.argmax(1) == y).sum())
